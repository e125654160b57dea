//! Reads the config keys of recurrent token mixers.

use lowbit_compute::{Activation, ConvolutionShape, ScanShape, ValueHeadOrder};
use lowbit_formats::{ExtendedFloat, Result};

use super::decoder_config::{DecoderConfig, FULL_ATTENTION, SLIDING_ATTENTION};
use super::layer_types::{LINEAR_ATTENTION, SHORT_CONV};
use crate::spec::{
    ConvolutionSpec, GatedDeltaSpec, GqaSpec, Mamba2Spec, NormSpec, RecurrentSpec, ShortConvSpec, TokenMixer,
};

/// The values of `layer_types` for attention and for the gated delta rule.
pub const GATED_DELTA_LAYER_TYPES: [&str; 2] = [FULL_ATTENTION, LINEAR_ATTENTION];

const DEFAULT_FULL_ATTENTION_INTERVAL: usize = 4;
/// The limit on each head count, head size and filter width. It keeps the size of a state from overflowing.
const MAX_RECURRENT_SIZE: usize = 4096;

/// A config key, and the value that transformers uses if it is absent.
#[derive(Clone, Copy)]
pub struct SizeKey(pub &'static str, pub usize);

/// The keys of a scan's sizes, and of the width of the convolution before it.
#[derive(Clone, Copy)]
pub struct ScanKeys {
    pub key_head_count: SizeKey,
    pub key_head_dim: SizeKey,
    pub value_head_count: SizeKey,
    pub value_head_dim: SizeKey,
    pub convolution_width: SizeKey,
}

/// A family's names for the keys of Mamba-2.
#[derive(Clone, Copy)]
pub struct Mamba2Keys {
    pub sizes: ScanKeys,
    /// It is true by default.
    pub convolution_bias: &'static str,
    /// It is false by default.
    pub projection_bias: &'static str,
    /// There is no limit by default.
    pub time_step_limit: &'static str,
}

pub const GATED_DELTA_KEYS: ScanKeys = ScanKeys {
    key_head_count: SizeKey("linear_num_key_heads", 16),
    key_head_dim: SizeKey("linear_key_head_dim", 128),
    value_head_count: SizeKey("linear_num_value_heads", 32),
    value_head_dim: SizeKey("linear_value_head_dim", 128),
    convolution_width: SizeKey("linear_conv_kernel_dim", 4),
};

impl DecoderConfig<'_> {
    /// Reads the gated delta rule, with a SiLU output gate and transformers' order of heads.
    pub fn read_gated_delta(&self) -> Result<GatedDeltaSpec> {
        let (shape, convolution) = self.read_scan_shapes(GATED_DELTA_KEYS)?;
        Ok(GatedDeltaSpec {
            shape,
            head_order: ValueHeadOrder::Grouped,
            convolution: ConvolutionSpec {
                shape: convolution,
                has_bias: false,
                activation: Some(self.read_activation()?),
            },
            norm: NormSpec { has_unit_offset: false, ..self.norm },
            gate_activation: Activation::Silu,
        })
    }

    /// Returns whether each layer has the gated delta rule instead of attention.
    pub fn read_gated_delta_layers(&self) -> Result<Vec<bool>> {
        if let Some(is_delta) = self.reader.get_layer_types("layer_types", GATED_DELTA_LAYER_TYPES, self.layer_count)? {
            return Ok(is_delta);
        }
        let interval = self.reader.get_size("full_attention_interval")?.unwrap_or(DEFAULT_FULL_ATTENTION_INTERVAL);
        Ok((1..=self.layer_count).map(|layer_number| !layer_number.is_multiple_of(interval)).collect())
    }

    /// Reads Mamba-2, whose convolution has `activation`.
    pub fn read_mamba2(&self, keys: Mamba2Keys, activation: Activation) -> Result<Mamba2Spec> {
        let reader = &self.reader;
        let (shape, convolution) = self.read_scan_shapes(keys.sizes)?;
        let limit = reader.get::<[ExtendedFloat; 2]>(keys.time_step_limit)?;
        let [min, max] = limit.map_or([0.0, f32::INFINITY], |limit| limit.map(|bound| bound.0 as f32));
        if !(min.is_finite() && 0.0 < max && min <= max) {
            let message = format!("{} must be a range with a positive value, not [{min}, {max}]", keys.time_step_limit);
            return Err(reader.make_error(message));
        }
        Ok(Mamba2Spec {
            shape,
            convolution: ConvolutionSpec {
                shape: convolution,
                has_bias: reader.get(keys.convolution_bias)?.unwrap_or(true),
                activation: Some(activation),
            },
            time_step_limit: [min, max],
            norm: self.norm,
            has_projection_bias: reader.get_flag(keys.projection_bias)?,
        })
    }

    /// Reads the token mixer of each of `layer_types`, which are short convolutions and attention with QK-norm.
    pub fn read_short_conv_mixers(&self, layer_types: &[&str], window: Option<usize>) -> Result<Vec<TokenMixer>> {
        let short_conv = RecurrentSpec::ShortConv(self.read_short_conv()?);
        let attention_types = layer_types.iter().filter(|&&layer_type| layer_type != SHORT_CONV);
        let windows = attention_types.map(|&layer_type| window.filter(|_| layer_type == SLIDING_ATTENTION));
        let mut attention_layers = self.read_gqa_layers_with_bias(&Vec::from_iter(windows))?.into_iter();
        let mixers = layer_types.iter().filter_map(|&layer_type| match layer_type {
            SHORT_CONV => Some(TokenMixer::Recurrent(short_conv)),
            _ => attention_layers.next().map(|gqa| TokenMixer::Gqa(GqaSpec { qk_norm: Some(self.norm), ..gqa })),
        });
        Ok(mixers.collect())
    }

    fn read_short_conv(&self) -> Result<ShortConvSpec> {
        let width = self.read_recurrent_size(SizeKey("conv_L_cache", 3))?;
        let shape = ConvolutionShape { channel_count: self.hidden_size, width, dilation: 1 };
        let has_bias = self.reader.get_flag("conv_bias")?;
        let convolution = ConvolutionSpec { shape, has_bias, activation: None };
        Ok(ShortConvSpec { convolution, has_projection_bias: has_bias })
    }

    /// Reads the shapes of a scan, and of the convolution over its queries, keys and values.
    fn read_scan_shapes(&self, keys: ScanKeys) -> Result<(ScanShape, ConvolutionShape)> {
        let key_head_count = self.read_recurrent_size(keys.key_head_count)?;
        let value_head_count = self.read_recurrent_size(keys.value_head_count)?;
        if !value_head_count.is_multiple_of(key_head_count) {
            return Err(self.reader.make_error(format!(
                "{} {key_head_count} does not divide {} {value_head_count}",
                keys.key_head_count.0, keys.value_head_count.0,
            )));
        }
        let shape = ScanShape {
            key_head_count,
            key_head_dim: self.read_recurrent_size(keys.key_head_dim)?,
            value_head_count,
            value_head_dim: self.read_recurrent_size(keys.value_head_dim)?,
        };
        let width = self.read_recurrent_size(keys.convolution_width)?;
        Ok((shape, ConvolutionShape { channel_count: shape.compute_qkv_size(), width, dilation: 1 }))
    }

    /// Reads a head count, a head size or a filter width.
    pub fn read_recurrent_size(&self, SizeKey(key, default): SizeKey) -> Result<usize> {
        let size = self.reader.get_size(key)?.unwrap_or(default);
        if !(1..=MAX_RECURRENT_SIZE).contains(&size) {
            return Err(self.reader.make_error(format!("{key} must be from 1 to {MAX_RECURRENT_SIZE}, not {size}")));
        }
        Ok(size)
    }
}
