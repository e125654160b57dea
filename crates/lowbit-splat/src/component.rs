//! The networks that make up a model, and the location of each one's checkpoint in a directory or on the Hugging Face
//! Hub.

use std::path::{Path, PathBuf};

use lowbit_formats::{Error, ProgressCallback, Result};
use lowbit_storage::hub;

use crate::variant::Variant;

/// One network of a model. The declaration order is part of the resume fingerprint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Component {
    Matte,
    Dino,
    Vae,
    Denoiser,
    Lora,
    OctreeDecoder,
    GaussianDecoder,
}

/// An ungated Hub repository, at a pinned commit.
struct Repository {
    name: &'static str,
    commit: &'static str,
}

const IDOL: Repository = Repository { name: "speridlabs/idol", commit: "2731c2291fc65a797c5cb627a5e5526fc1490902" };
const IDOL_TURBO: Repository =
    Repository { name: "speridlabs/idol-turbo", commit: "45cdd41f1f4d6d70496daa7d619f57ad79307a37" };
const TRIPOSPLAT: Repository =
    Repository { name: "VAST-AI/TripoSplat", commit: "56a96e603204ec410c4da60c13ea4fa09a2169a9" };

impl Component {
    const ALL: [Self; 7] =
        [Self::Matte, Self::Dino, Self::Vae, Self::Denoiser, Self::Lora, Self::OctreeDecoder, Self::GaussianDecoder];

    /// Returns the components that `variant` needs.
    pub fn list_required(variant: Variant) -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(move |&component| component != Self::Lora || variant == Variant::IdolTurbo)
    }

    /// The file name in lowbit's directory layout and in Idol's repositories.
    pub fn file_name(self) -> &'static str {
        match self {
            Self::Matte => "birefnet.safetensors",
            Self::Dino => "dinov3.safetensors",
            Self::Vae => "flux2-vae.safetensors",
            Self::Denoiser => "denoiser.safetensors",
            Self::Lora => "idol_turbo_lora.safetensors",
            Self::OctreeDecoder => "decoder.safetensors",
            Self::GaussianDecoder => "decoder_gs.safetensors",
        }
    }

    /// The prefix of a decoder's tensor names in a file that holds both decoders.
    pub fn shared_file_prefix(self) -> Option<&'static str> {
        match self {
            Self::OctreeDecoder => Some("octree"),
            Self::GaussianDecoder => Some("gs"),
            _ => None,
        }
    }

    /// The path within TripoSplat's repository.
    fn triposplat_path(self) -> &'static str {
        match self {
            Self::Matte => "background_removal/birefnet.safetensors",
            Self::Dino => "clip_vision/dino_v3_vit_h.safetensors",
            Self::Vae => "vae/flux2-vae.safetensors",
            Self::Denoiser => "diffusion_models/triposplat_fp16.safetensors",
            Self::Lora => self.file_name(),
            Self::OctreeDecoder | Self::GaussianDecoder => "vae/triposplat_vae_decoder_fp16.safetensors",
        }
    }

    /// Finds the checkpoint in `directory`, which has lowbit's layout or that of TripoSplat's repository.
    pub fn find_file(self, directory: &Path) -> Result<PathBuf> {
        let shared_file = self.shared_file_prefix().map(|_| Self::OctreeDecoder.file_name());
        let candidates = [self.file_name(), self.triposplat_path()].into_iter().chain(shared_file);
        candidates
            .map(|candidate| directory.join(candidate))
            .find(|path| path.exists())
            .ok_or_else(|| Error::file(directory.join(self.file_name()), "this file is missing"))
    }

    /// Returns the path of the published checkpoint in the Hub cache, downloading it if necessary.
    pub fn download_file(self, variant: Variant, progress: Option<ProgressCallback>) -> Result<PathBuf> {
        let (repository, file) = match (self, variant) {
            // Idol takes its encoders from gated repositories. TripoSplat's ungated copies are the same networks.
            (Self::Dino | Self::Vae, _) | (_, Variant::TripoSplat) => (TRIPOSPLAT, self.triposplat_path()),
            (Self::Lora, _) => (IDOL_TURBO, self.file_name()),
            _ => (IDOL, self.file_name()),
        };
        hub::resolve_file(repository.name, repository.commit, file, progress)
    }
}
