//! Reads the config keys that all families share, and assembles layers into a [`ModelSpec`].

use lowbit_compute::{Activation, MlpActivation};
use lowbit_formats::{ConfigReader, Result};

use super::layer_types::read_layer_count;
use super::rope::RopeConfig;
use crate::spec::{FeedForward, GqaSpec, LayerSpec, MlpSpec, ModelSpec, NormSpec, Rope, Sublayer, TokenMixer};

pub const FULL_ATTENTION: &str = "full_attention";
pub const SLIDING_ATTENTION: &str = "sliding_attention";

const MAX_LAYER_COUNT: usize = 4096;
pub const MAX_HEAD_DIM: usize = 4096;
const DEFAULT_SLIDING_WINDOW: usize = 4096;

/// The values that a family's config class in transformers uses for absent keys.
#[derive(Clone, Copy)]
pub struct Defaults {
    /// `None` is the number of query heads.
    pub kv_head_count: Option<usize>,
    /// `None` is the hidden size divided by the number of query heads.
    pub head_dim: Option<usize>,
    pub max_position_embeddings: usize,
    pub rope_theta: f64,
    pub partial_rotary_factor: f64,
    pub norm_epsilon: f64,
    /// The key that names the activation.
    pub activation_key: &'static str,
    pub activation: Activation,
    pub has_tied_embeddings: bool,
}

/// A config, with the sizes that are common to all families already parsed.
#[derive(Clone, Copy)]
pub struct DecoderConfig<'a> {
    pub reader: ConfigReader<'a>,
    pub defaults: Defaults,
    pub hidden_size: usize,
    pub head_count: usize,
    pub layer_count: usize,
    pub max_position_embeddings: usize,
    /// The options of every RMSNorm, unless the family overrides them.
    pub norm: NormSpec,
    /// The scale on the output of every sublayer.
    pub residual_multiplier: f32,
    /// Whether every sublayer has a norm on its input.
    pub has_pre_norms: bool,
    /// Whether every sublayer has a norm on its output.
    pub has_post_norms: bool,
}

impl<'a> DecoderConfig<'a> {
    pub fn read(reader: ConfigReader<'a>, defaults: Defaults) -> Result<Self> {
        let hidden_size = reader.require("hidden_size", ConfigReader::get_size)?;
        let head_count = reader.require("num_attention_heads", ConfigReader::get_size)?;
        let layer_count = read_layer_count(&reader)?;
        if layer_count > MAX_LAYER_COUNT {
            let message = format!("num_hidden_layers must be at most {MAX_LAYER_COUNT}, not {layer_count}");
            return Err(reader.make_error(message));
        }

        let max_position_embeddings = reader.get_size("max_position_embeddings")?;
        let epsilon = reader.get_positive_float("rms_norm_eps")?.unwrap_or(defaults.norm_epsilon);
        Ok(Self {
            reader,
            defaults,
            hidden_size,
            head_count,
            layer_count,
            max_position_embeddings: max_position_embeddings.unwrap_or(defaults.max_position_embeddings),
            norm: NormSpec { epsilon: epsilon as f32, has_weight: true, has_unit_offset: false },
            residual_multiplier: 1.0,
            has_pre_norms: true,
            has_post_norms: false,
        })
    }

    /// Returns this config with the norms' epsilon from `key`, if that is set.
    pub fn with_norm_epsilon(&self, key: &str) -> Result<Self> {
        let epsilon = self.reader.get_positive_float(key)?.map_or(self.norm.epsilon, |epsilon| epsilon as f32);
        Ok(Self { norm: NormSpec { epsilon, ..self.norm }, ..*self })
    }

    /// Returns `alias` if the config sets it, or else `key`.
    pub fn select_key(&self, alias: &'static str, key: &'static str) -> &'static str {
        if self.reader.values.get(alias).is_some_and(|value| !value.is_null()) { alias } else { key }
    }

    /// Reads a size that the config must have.
    pub fn require_size(&self, key: &str) -> Result<usize> {
        self.reader.require(key, ConfigReader::get_size)
    }

    /// Returns the sliding window of each layer.
    ///
    /// `layer_types` selects the layers that have `window`. If that key is absent, `is_sliding_by_default` does.
    pub fn read_layer_windows(
        &self,
        window: Option<usize>,
        is_sliding_by_default: impl Fn(usize) -> bool,
    ) -> Result<Vec<Option<usize>>> {
        let layer_types = [FULL_ATTENTION, SLIDING_ATTENTION];
        let is_sliding = match self.reader.get_layer_types("layer_types", layer_types, self.layer_count)? {
            Some(is_sliding) if window.is_none() && is_sliding.contains(&true) => {
                let message = "layer_types has sliding_attention, but the model has no sliding window";
                return Err(self.reader.make_error(message));
            }
            Some(is_sliding) => is_sliding,
            None => (0..self.layer_count).map(is_sliding_by_default).collect(),
        };
        Ok(is_sliding.into_iter().map(|is_sliding| window.filter(|_| is_sliding)).collect())
    }

    /// Returns `window` for each layer, for families in which transformers ignores `layer_types`. A `layer_types` that
    /// disagrees is rejected.
    pub fn read_uniform_windows(&self, window: Option<usize>) -> Result<Vec<Option<usize>>> {
        let windows = self.read_layer_windows(window, |_| true)?;
        if windows.iter().any(|&layer_window| layer_window != window) {
            return Err(self.reader.make_unsupported_error("layer_types"));
        }
        Ok(windows)
    }

    /// Returns `None` for each layer, for families without sliding-window attention. A `sliding_window` is rejected.
    pub fn read_full_attention_windows(&self) -> Result<Vec<Option<usize>>> {
        self.reader.require_default("sliding_window", ())?;
        self.read_uniform_windows(None)
    }

    /// Reads the RoPE of layers of type `layer_type`. `dim_key` is the key that gave `head_dim`, for error messages.
    pub fn read_rope(&self, layer_type: &str, dim_key: &str, head_dim: usize) -> Result<Rope> {
        if !(2..=MAX_HEAD_DIM).contains(&head_dim) || !head_dim.is_multiple_of(2) {
            let message = format!("{dim_key} must be even and from 2 to {MAX_HEAD_DIM}, not {head_dim}");
            return Err(self.reader.make_error(message));
        }
        self.read_rope_config(layer_type)?.build_rope(head_dim)
    }

    /// Reads the RoPE parameters of layers of type `layer_type`.
    pub fn read_rope_config(&self, layer_type: &str) -> Result<RopeConfig<'a>> {
        RopeConfig::read(self.reader, layer_type, &self.defaults, self.max_position_embeddings)
    }

    pub fn read_activation(&self) -> Result<Activation> {
        let key = self.defaults.activation_key;
        match self.reader.get::<String>(key)?.as_deref() {
            None => Ok(self.defaults.activation),
            Some("silu" | "swish") => Ok(Activation::Silu),
            Some("relu2") => Ok(Activation::SquaredRelu),
            Some("gelu_pytorch_tanh") => Ok(Activation::GeluTanh),
            Some(_) => Err(self.reader.make_unsupported_error(key)),
        }
    }

    /// Reads a gated MLP. `mlp_bias` is not read.
    pub fn read_mlp(&self) -> Result<MlpSpec> {
        self.read_mlp_with_size("intermediate_size")
    }

    /// Like [`Self::read_mlp`], with the intermediate size that `size_key` gives.
    pub fn read_mlp_with_size(&self, size_key: &str) -> Result<MlpSpec> {
        Ok(MlpSpec::new(self.require_size(size_key)?, MlpActivation::Gated(self.read_activation()?)))
    }

    /// Builds a layer that has both sublayers.
    pub fn build_layer(&self, token_mixer: TokenMixer, feed_forward: FeedForward) -> LayerSpec {
        LayerSpec {
            ngram_embedding: None,
            token_mixer: Some(self.build_sublayer(token_mixer)),
            feed_forward: Some(self.build_sublayer(feed_forward)),
        }
    }

    /// Wraps `body` in the norms and the residual connection of this config.
    pub fn build_sublayer<T>(&self, body: T) -> Sublayer<T> {
        Sublayer {
            pre_norm: self.has_pre_norms.then_some(self.norm),
            body,
            post_norm: self.has_post_norms.then_some(self.norm),
            residual_multiplier: self.residual_multiplier,
        }
    }

    /// Builds a model with one layer for each element of `attention_layers`, all with `feed_forward`.
    pub fn build_gqa_model(
        &self,
        attention_layers: impl IntoIterator<Item = GqaSpec>,
        feed_forward: FeedForward,
    ) -> Result<ModelSpec> {
        let build_layer = |gqa| self.build_layer(TokenMixer::Gqa(gqa), feed_forward.clone());
        self.build_model(attention_layers.into_iter().map(build_layer).collect())
    }

    /// Builds a model from `layers`, with unscaled embeddings and logits.
    pub fn build_model(&self, layers: Vec<LayerSpec>) -> Result<ModelSpec> {
        let mixers = layers.iter().filter_map(LayerSpec::get_token_mixer);
        if mixers.clone().next().is_none() {
            return Err(self.reader.make_error("no layer has attention or another token mixer"));
        }

        // RoPE scaling can extend the context. The RoPE of a full-attention layer takes precedence.
        let full_attention_mixers = mixers.clone().filter(|mixer| mixer.get_sliding_window().is_none());
        let rope = full_attention_mixers.chain(mixers).find_map(TokenMixer::get_rope);

        Ok(ModelSpec {
            model_type: self.reader.require("model_type", ConfigReader::get)?,
            vocab_size: self.require_size("vocab_size")?,
            max_context_length: rope.map_or(self.max_position_embeddings, |rope| rope.max_context_length),
            hidden_size: self.hidden_size,
            hyper_connection: None,
            per_layer_embedding: None,
            has_layer_output_scales: false,
            embedding_multiplier: 1.0,
            embedding_norm: None,
            final_norm: self.norm,
            logit_scale: 1.0,
            logit_soft_cap: None,
            has_tied_embeddings: self.reader.get("tie_word_embeddings")?.unwrap_or(self.defaults.has_tied_embeddings),
            mtp_layer_count: self.reader.get::<u8>("num_nextn_predict_layers")?.unwrap_or(0).into(),
            mtp: None,
            has_int8_kv_cache: false,
            layers,
        })
    }
}

/// Reads `sliding_window`, for families in which an absent key is 4,096 and null is full attention.
pub fn read_sliding_window(reader: &ConfigReader) -> Result<Option<usize>> {
    match reader.values.contains_key("sliding_window") {
        true => reader.get_size("sliding_window"),
        false => Ok(Some(DEFAULT_SLIDING_WINDOW)),
    }
}
