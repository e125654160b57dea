//! The decoders from the latent to Gaussians. The octree decoder samples anchor points, and the Gaussian decoder
//! predicts a group of Gaussians around each anchor.

mod cross_attention;
pub mod gaussians;
pub mod octree;
mod point_embedder;
