//! Runs a model one sublayer at a time on chunks of tokens, so that the whole model is never in memory.

use lowbit_compute::Device;
use lowbit_formats::{Format, Result, WeightSource};
use lowbit_llm::{HiddenStates, ModelSpec, SublayerId, SublayerRunner, Tensor, TensorKind};

/// Runs sublayers on hidden states. Each chunk of tokens is an independent sequence.
pub struct ChunkRunner<'a, D> {
    pub device: &'a D,
    pub config: &'a ModelSpec,
    /// Tokens per chunk.
    pub chunk_length: usize,
}

impl<'a, D: Device> ChunkRunner<'a, D> {
    /// Returns the hidden states before the first layer, using the embeddings in their stored format.
    pub fn embed_tokens(&self, tensors: &[Tensor], token_ids: &[u32]) -> Result<HiddenStates> {
        let embedding = Tensor::find_embedding(tensors);
        self.config.embed_tokens(&[Tensor { info: embedding.stored.info(), ..embedding.clone() }], token_ids)
    }

    /// Loads `sublayer` with its matrices in their stored formats, not their target formats.
    ///
    /// Matrices that are multiplied and are still floats are loaded as Int8, which is four times as fast.
    pub fn load_sublayer(&self, sublayer: SublayerId, tensors: &[Tensor]) -> Result<SublayerRunner<'a, D>> {
        let mut tensors = sublayer.select_tensors(self.config, tensors);
        for tensor in tensors.iter_mut().filter(|tensor| tensor.kind.is_quantizable()) {
            tensor.info = tensor.stored.info();
            if tensor.info.format.is_float() && tensor.kind != TensorKind::LookupTable {
                tensor.info.format = Format::Int8;
            }
        }
        SublayerRunner::load(self.device, self.config, sublayer, &tensors)
    }

    /// Loads `sublayer` with [`Self::load_sublayer`], and returns its output for `hidden_states`.
    pub fn run_sublayer(
        &self,
        sublayer: SublayerId,
        tensors: &[Tensor],
        hidden_states: &HiddenStates,
    ) -> Result<Vec<f32>> {
        self.run_chunks(&mut self.load_sublayer(sublayer, tensors)?, hidden_states)
    }

    /// Runs `sublayer` on each chunk of `hidden_states`, and returns the new residual stream, or the LM head's logits.
    pub fn run_chunks(&self, sublayer: &mut SublayerRunner<D>, hidden_states: &HiddenStates) -> Result<Vec<f32>> {
        let mut output = Vec::with_capacity(hidden_states.residual.len());
        for chunk in hidden_states.iter_chunks(0..hidden_states.count_tokens(), self.chunk_length) {
            sublayer.run(&chunk)?;
            sublayer.read_output(&mut output)?;
        }
        Ok(output)
    }
}
