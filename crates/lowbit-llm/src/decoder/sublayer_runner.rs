//! Runs one sublayer in isolation, so that calibration can process a model that does not fit in memory.

use std::ops::Range;
use std::slice;

use lowbit_compute::{Device, RmsNorm};
use lowbit_formats::{Error, Result};

use super::activations::Activations;
use super::feed_forward::FeedForwardBlock;
use super::layer_loader::LayerLoader;
use super::layer_ops::LayerOps;
use super::lm_head::LmHead;
use super::moe::ExpertConnection;
use super::ngram_embedding::TokenSpan;
use super::rms_norm::normalize_rows;
use super::sublayer_loader::PartialLayer;
use super::token_mixer::{TokenMixerBlock, TokenMixerWeights};
use crate::spec::ModelSpec;
use crate::sublayer::{ActivationSource, HiddenStates, SublayerId};
use crate::weights::Tensor;

/// One sublayer on a device. Its input is the hidden states of a prompt from position 0.
pub struct SublayerRunner<'a, D: Device> {
    device: &'a D,
    spec: &'a ModelSpec,
    sublayer: LoadedSublayer<D>,
    activations: Activations<D>,
    /// The number of tokens in the latest run.
    token_count: usize,
}

enum LoadedSublayer<D: Device> {
    Layer(Box<PartialLayer<D>>),
    LmHead(Box<LmHead<D>>),
}

/// The location of a matmul's input among the activations, before its norm.
struct InputLocation<'a, D: Device> {
    /// `None` for the input of the sublayer.
    buffer: Option<&'a D::Buffer>,
    /// `None` for whole rows.
    columns: Option<Range<usize>>,
    norm: Option<&'a RmsNorm<D>>,
}

impl<'a, D: Device> InputLocation<'a, D> {
    fn new(buffer: &'a D::Buffer, norm: Option<&'a RmsNorm<D>>) -> Self {
        Self { buffer: Some(buffer), columns: None, norm }
    }
}

impl<'a, D: Device> SublayerRunner<'a, D> {
    /// Loads the sublayer `id` from `tensors`, which [`SublayerId::select_tensors`] returns.
    pub fn load(device: &'a D, spec: &'a ModelSpec, id: SublayerId, tensors: &[Tensor]) -> Result<Self> {
        let loader = LayerLoader::new_temporary(device, spec, tensors);
        let sublayer = match id {
            SublayerId::LmHead => LoadedSublayer::LmHead(Box::new(loader.load_lm_head()?)),
            _ => LoadedSublayer::Layer(Box::new(loader.load_partial_layer(id)?)),
        };
        Ok(Self { device, spec, sublayer, activations: Activations::for_model(spec), token_count: 0 })
    }

    /// Runs the sublayer on `input`. Attention accepts at most [`ModelSpec::get_max_sublayer_tokens`] tokens.
    pub fn run(&mut self, input: &HiddenStates) -> Result<()> {
        let Self { device, spec, .. } = *self;
        let activations = &mut self.activations;
        let token_count = input.count_tokens();
        let mut ops = LayerOps { device, prefill_row_count: token_count };
        let upload_residual = |residual: &[f32], activations: &mut Activations<D>| {
            device.upload(residual, spec.compute_residual_size(), activations.get_streams_mut());
        };

        match &mut self.sublayer {
            LoadedSublayer::Layer(layer) => {
                if token_count != self.token_count {
                    layer.ropes.upload_tables(device, &Vec::from_iter(0..token_count), &mut activations.rope_tables);
                }
                upload_token_rows(&ops, spec, layer, &input.token_ids, activations)?;

                let PartialLayer { weights, kv_source, state, expert_cache, .. } = &mut **layer;
                state.run_pass(device, token_count, |state, mut slots| {
                    if let Some(source) = kv_source {
                        let source_input = input.kv_source_inputs.get(&source.layer_index).ok_or_else(|| {
                            Error::Input(format!("the hidden states lack the input of layer {}", source.layer_index))
                        })?;
                        upload_residual(source_input, activations);
                        ops.run_layers(
                            slice::from_ref(&source.weights),
                            slots,
                            state,
                            None,
                            expert_cache,
                            activations,
                        )?;
                        slots = &slots[1..];
                    }
                    upload_residual(&input.residual, activations);
                    ops.run_layers(slice::from_ref(&*weights), slots, state, None, expert_cache, activations)
                })?;
            }
            LoadedSublayer::LmHead(lm_head) => {
                upload_residual(&input.residual, activations);
                ops.compute_logits(lm_head, activations);
            }
        }
        self.token_count = token_count;
        Ok(())
    }

    /// Appends the output of the latest run to `output`: the updated residual stream, or the logits of the LM head.
    pub fn read_output(&self, output: &mut Vec<f32>) -> Result<()> {
        let buffer = match self.sublayer {
            LoadedSublayer::Layer(_) => self.activations.get_streams(),
            LoadedSublayer::LmHead(_) => &self.activations.logits,
        };
        self.device.download(buffer, 0..self.token_count, output)
    }

    /// Appends to `output` the normalized input of the matrices that read `source`. Unless that is the residual stream
    /// of `input` itself, this runs the sublayer.
    ///
    /// # Panics
    ///
    /// Panics if no matrix of the sublayer reads `source`.
    pub fn compute_inputs(
        &mut self,
        source: ActivationSource,
        input: &HiddenStates,
        output: &mut Vec<f32>,
    ) -> Result<()> {
        if self.locate_input(source).is_none_or(|location| location.buffer.is_some()) {
            self.run(input)?;
        }
        let location = self.locate_input(source).unwrap_or_else(|| panic!("the sublayer has no {source:?} input"));

        let start = output.len();
        match location.buffer {
            Some(buffer) => self.device.download(buffer, 0..self.token_count, output)?,
            None => output.extend_from_slice(&input.residual),
        }
        if let Some(columns) = location.columns {
            let rows = output.split_off(start);
            output.extend(rows.chunks(rows.len() / self.token_count).flat_map(|row| &row[columns.clone()]));
        }
        if let Some(norm) = location.norm {
            let mut weight = Vec::new();
            self.device.download(&norm.weight, 0..1, &mut weight)?;
            normalize_rows(&mut output[start..], &weight, norm.epsilon);
        }
        Ok(())
    }

    /// Returns `None` if no matrix reads `source`, or if its buffer does not exist before the first run.
    fn locate_input(&self, source: ActivationSource) -> Option<InputLocation<'_, D>> {
        let weights = match &self.sublayer {
            LoadedSublayer::Layer(layer) => &layer.weights,
            LoadedSublayer::LmHead(lm_head) => {
                return (source == ActivationSource::Residual).then(|| self.locate_residual(lm_head.norm.as_ref()));
            }
        };
        match (&weights.token_mixer, &weights.feed_forward, source) {
            (Some(block), _, _) => self.locate_mixer_input(block, source),
            (_, Some(block), _) => self.locate_feed_forward_input(block, source),
            (_, _, ActivationSource::NgramEmbeddings) => {
                Some(InputLocation::new(self.activations.ngram.embeddings.values().next()?, None))
            }
            (_, _, ActivationSource::Residual) => Some(self.locate_residual(None)),
            (_, _, ActivationSource::OutputProjection) => {
                Some(InputLocation::new(&self.activations.per_layer.as_ref()?.gated_input, None))
            }
            (_, _, ActivationSource::CompressedQuery | ActivationSource::CompressedKv) => None,
        }
    }

    /// Locates what the sublayer reads from the residual stream, which any hyper-connection mixes first.
    fn locate_residual<'s>(&'s self, norm: Option<&'s RmsNorm<D>>) -> InputLocation<'s, D> {
        let buffer = self.activations.streams.as_ref().map(|streams| &streams.sublayer_input);
        InputLocation { buffer, columns: None, norm }
    }

    fn locate_mixer_input<'s>(
        &'s self,
        block: &'s TokenMixerBlock<D>,
        source: ActivationSource,
    ) -> Option<InputLocation<'s, D>> {
        let Activations { mixer_input, mixer_output, .. } = &self.activations;
        match (source, &block.weights) {
            (ActivationSource::Residual, _) => Some(self.locate_residual(block.pre_norm.as_ref())),
            (ActivationSource::OutputProjection, _) => {
                Some(InputLocation::new(mixer_output, block.output.sub_norm.as_ref()))
            }
            (ActivationSource::CompressedQuery, TokenMixerWeights::Mla(mla)) => {
                let columns = 0..mla.spec.q_lora_rank?;
                Some(InputLocation { buffer: Some(mixer_input), columns: Some(columns), norm: mla.query_norm.as_ref() })
            }
            (ActivationSource::CompressedKv, TokenMixerWeights::Mla(mla)) => {
                let first_column = mla.spec.q_lora_rank.unwrap_or(0);
                let columns = first_column..first_column + mla.spec.kv_lora_rank;
                Some(InputLocation { buffer: Some(mixer_input), columns: Some(columns), norm: Some(&mla.latent_norm) })
            }
            _ => None,
        }
    }

    /// Locates an input of the block's dense MLP, or else of its isolated expert.
    fn locate_feed_forward_input<'s>(
        &'s self,
        block: &'s FeedForwardBlock<D>,
        source: ActivationSource,
    ) -> Option<InputLocation<'s, D>> {
        let buffers = &self.activations.feed_forward;
        match (source, &block.mlp, &block.moe) {
            (ActivationSource::Residual, Some(_), _) => Some(self.locate_residual(block.pre_norm.as_ref())),
            (ActivationSource::Residual, None, Some(moe)) => Some(match moe.connection {
                ExpertConnection::Latent { .. } => InputLocation::new(&buffers.experts.latent_input, None),
                ExpertConnection::Direct { .. } | ExpertConnection::PostNorm { .. } => {
                    self.locate_residual(moe.pre_norm.as_ref().or(block.pre_norm.as_ref()))
                }
            }),
            (ActivationSource::OutputProjection, Some(mlp), _) => {
                Some(InputLocation::new(&buffers.mlp.intermediate, mlp.down.sub_norm.as_ref()))
            }
            (ActivationSource::OutputProjection, None, Some(_)) => {
                Some(InputLocation::new(&buffers.experts.isolated_expert.intermediate, None))
            }
            _ => None,
        }
    }
}

/// Uploads the table rows that `layer` reads for `token_ids`.
fn upload_token_rows<D: Device>(
    ops: &LayerOps<D>,
    spec: &ModelSpec,
    layer: &PartialLayer<D>,
    token_ids: &[u32],
    activations: &mut Activations<D>,
) -> Result<()> {
    if let Some(block) = &layer.weights.ngram_embedding {
        ops.upload_ngram_rows(block, [TokenSpan { previous_ids: &[], token_ids }], activations)?;
    }
    if let Some(tables) = &layer.per_layer_tables {
        let buffers = activations.per_layer.get_or_insert_default();
        let embeddings = spec.read_scaled_embeddings(&tables.token_embeddings, token_ids)?;
        ops.device.upload(&embeddings, spec.hidden_size, &mut buffers.embeddings);
        ops.upload_per_layer_rows(&tables.per_layer_embeddings, token_ids, buffers)?;
    }
    Ok(())
}
