//! The licenses of the published weights.

use std::fmt;

use crate::variant::Variant;

/// The license of one network's weights.
#[derive(Clone, Copy, Debug)]
pub struct License {
    /// The network, and its publisher.
    pub weights: &'static str,
    /// The name of the license, and any notable restriction.
    pub terms: &'static str,
}

impl Variant {
    /// Returns the licenses of all the weights that this variant uses.
    pub fn list_licenses(self) -> [License; 4] {
        let model_license = match self {
            Self::IdolTurbo => License { weights: "Idol and Idol Turbo (Sperid Labs)", terms: "Apache-2.0" },
            Self::Idol => License { weights: "Idol (Sperid Labs)", terms: "Apache-2.0" },
            Self::TripoSplat => License { weights: "TripoSplat (VAST)", terms: "MIT" },
        };
        [
            model_license,
            License { weights: "BiRefNet", terms: "MIT" },
            License { weights: "FLUX.2 VAE (Black Forest Labs)", terms: "Apache-2.0" },
            License {
                weights: "DINOv3 (Meta)",
                terms: "the DINOv3 License, which prohibits military use and must accompany any copy",
            },
        ]
    }
}

impl fmt::Display for License {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}", self.weights, self.terms)
    }
}
