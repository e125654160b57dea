//! The three published models, and the sampling settings in which they differ.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::networks::vae::PosteriorSampling;

/// One of the published models. They share an architecture, and differ in their weights and sampling settings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum Variant {
    /// Idol with a LoRA. It takes 5 steps, without classifier-free guidance.
    #[default]
    #[serde(rename = "idol-turbo")]
    IdolTurbo,
    /// Sperid Labs' model. It takes 50 steps, with classifier-free guidance.
    #[serde(rename = "idol")]
    Idol,
    /// VAST's model. It takes 20 steps, with classifier-free guidance.
    #[serde(rename = "triposplat")]
    TripoSplat,
}

impl Variant {
    /// Every variant.
    pub const ALL: [Self; 3] = [Self::IdolTurbo, Self::Idol, Self::TripoSplat];

    /// The name that [`Model::open`](crate::Model::open) accepts.
    pub fn name(self) -> &'static str {
        match self {
            Self::IdolTurbo => "idol-turbo",
            Self::Idol => "idol",
            Self::TripoSplat => "triposplat",
        }
    }

    /// Parses a [name](Self::name), ignoring ASCII case.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|variant| variant.name().eq_ignore_ascii_case(name))
    }

    pub(crate) fn default_step_count(self) -> usize {
        match self {
            Self::IdolTurbo => 5,
            Self::Idol => 50,
            Self::TripoSplat => 20,
        }
    }

    /// The scale of classifier-free guidance. A scale of 1 disables it.
    pub(crate) fn guidance_scale(self) -> f32 {
        match self {
            Self::IdolTurbo => 1.0,
            Self::Idol => 4.0,
            Self::TripoSplat => 3.0,
        }
    }

    pub(crate) fn posterior_sampling(self) -> PosteriorSampling {
        match self {
            Self::IdolTurbo | Self::Idol => {
                PosteriorSampling { batch_norm_epsilon: 1e-4, min_log_variance: -30.0, max_log_variance: 20.0 }
            }
            Self::TripoSplat => {
                PosteriorSampling { batch_norm_epsilon: 1e-5, min_log_variance: f32::MIN, max_log_variance: f32::MAX }
            }
        }
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}
