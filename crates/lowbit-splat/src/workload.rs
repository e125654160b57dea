//! Benchmark workloads for the two layers that dominate a run's time.

use lowbit_compute::{VISION_HEAD_DIM, VisionOps};
use lowbit_formats::Result;

use crate::component::Component;
use crate::model::Model;
use crate::networks::denoiser::{Block, JOINT_STACK};
use crate::networks::dino;
use crate::networks::layers::{download_rows, upload_rows};
use crate::networks::transformer::{BlockModulation, MODULATION_VECTOR_COUNT, Scratch, SequenceLayout};
use crate::noise::{Distribution, NoiseSource};

/// One loaded layer, with random input tokens.
pub struct Workload<'a> {
    /// `denoiser_block` or `dino_layer`.
    pub name: &'static str,
    /// The number of input tokens.
    pub token_count: usize,
    /// The number of multiply-accumulates in the layer's projections, MLP and attention.
    pub mac_count: usize,
    /// Runs one forward pass, and waits for the device to finish it.
    pub run_once: Box<dyn FnMut() -> Result<()> + 'a>,
}

struct LayerShape {
    token_count: usize,
    hidden_size: usize,
    /// The number of weights in all the matrices of the MLP.
    mlp_weight_count: usize,
}

impl Model {
    /// Loads one joint block of the denoiser and one layer of DINOv3, with the token counts of a real run.
    pub fn create_workloads<'a, D: VisionOps>(&'a self, device: &'a D) -> Result<[Workload<'a>; 2]> {
        let dino_shape = dino::Shape::from_weights(&self.create_loader(device, Component::Dino))?;
        Ok([self.create_denoiser_workload(device, dino_shape)?, self.create_dino_workload(device, dino_shape)?])
    }

    fn create_denoiser_workload<'a, D: VisionOps>(
        &'a self,
        device: &'a D,
        dino_shape: dino::Shape,
    ) -> Result<Workload<'a>> {
        let loader = self.create_loader(device, Component::Denoiser);
        let denoiser_shape = self.read_denoiser_shape(device)?;
        let hidden_size = denoiser_shape.hidden_size;
        // The latent tokens, the camera token and the image tokens.
        let token_count = denoiser_shape.latent_token_count + 1 + dino_shape.count_tokens(self.image_extent());
        let mlp_weight_count = 2 * hidden_size * loader.get_output_size("blocks.0.mlp.mlp.0")?;

        let block = Block::load(&loader, JOINT_STACK, 0, None, hidden_size)?;
        let modulation = BlockModulation::from_adaln(device, &vec![0.5; MODULATION_VECTOR_COUNT * hidden_size]);
        let shape = LayerShape { token_count, hidden_size, mlp_weight_count };
        Workload::new(device, "denoiser_block", shape, move |hidden_states, scratch| {
            block.forward(&modulation, SequenceLayout::new(token_count), hidden_states, scratch);
        })
    }

    fn create_dino_workload<'a, D: VisionOps>(
        &'a self,
        device: &'a D,
        dino_shape: dino::Shape,
    ) -> Result<Workload<'a>> {
        let loader = self.create_loader(device, Component::Dino).get_module("layer.0");
        let hidden_size = dino_shape.hidden_size;
        let token_count = dino_shape.count_tokens(self.image_extent());
        let mlp_weight_count = 3 * hidden_size * loader.get_output_size("mlp.up_proj")?;

        let layer = dino::Layer::load(&loader, hidden_size)?;
        let rope_table = upload_rows(device, &dino_shape.compute_rope_table(self.image_extent()), VISION_HEAD_DIM);
        let shape = LayerShape { token_count, hidden_size, mlp_weight_count };
        Workload::new(device, "dino_layer", shape, move |hidden_states, scratch| {
            layer.forward(&rope_table, token_count, hidden_states, scratch);
        })
    }
}

impl<'a> Workload<'a> {
    fn new<D: VisionOps>(
        device: &'a D,
        name: &'static str,
        shape: LayerShape,
        forward: impl Fn(&mut D::Buffer, &mut Scratch<D>) + 'a,
    ) -> Result<Self> {
        let LayerShape { token_count, hidden_size, mlp_weight_count } = shape;
        let projection_macs = 4 * hidden_size * hidden_size;
        let attention_macs = 2 * token_count * hidden_size;
        let mac_count = token_count * (projection_macs + attention_macs + mlp_weight_count);

        let tokens = NoiseSource::new(0, None)?.sample_tensor(
            "tokens",
            &[token_count, hidden_size],
            Distribution::StandardNormal,
        )?;
        let mut hidden_states = upload_rows(device, &tokens, hidden_size);
        let mut scratch = Scratch::default();
        let run_once = Box::new(move || {
            forward(&mut hidden_states, &mut scratch);
            download_rows(device, &hidden_states, 1).map(drop)
        });
        Ok(Self { name, token_count, mac_count, run_once })
    }
}
