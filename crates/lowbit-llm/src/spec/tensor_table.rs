//! Identifies a model's tensors by role, and maps each role to its names in checkpoints.
//!
//! Each family has one [`TensorTable`]. The loader, the quantizer and the exporters all take names from it.

use super::recurrent::RecurrentTensor;
use super::tensor_layout::{Alias, GgufTransform, Stacking, StorageLayout};
use super::{HyperConnectionSite, HyperConnectionTensor, MtpTensor, NgramTensor, PerLayerTensor};

const LAYER_PREFIX: &str = "model.layers.";
const GGUF_LAYER_PREFIX: &str = "blk.";
/// The placeholder for an expert's index in a [`TensorName`].
const EXPERT_PLACEHOLDER: &str = "{expert}";

/// A projection of an MLP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MlpProjection {
    /// The projection that the activation is applied to.
    Gate,
    /// The projection that the activated gate multiplies, or that an ungated MLP applies its activation to.
    Up,
    /// The projection back to the hidden size.
    Down,
}

impl MlpProjection {
    /// All projections, in checkpoint order.
    pub const ALL: [Self; 3] = [Self::Gate, Self::Up, Self::Down];
}

/// The function of a tensor in the forward pass, independent of its name in any checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TensorRole {
    /// The token embeddings.
    Embedding,
    /// The norm before the LM head.
    FinalNorm,
    /// The projection to logits.
    LmHead,

    /// The scale on the residual stream after a layer.
    LayerOutputScale,
    /// A tensor of per-layer embeddings.
    PerLayer(PerLayerTensor),
    /// A tensor of n-gram embeddings.
    Ngram(NgramTensor),
    /// A tensor of a hyper-connection.
    HyperConnection(HyperConnectionSite, HyperConnectionTensor),
    /// A tensor of the multi-token prediction head, outside its decoder layer.
    Mtp(MtpTensor),

    /// The norm before the token mixer.
    MixerPreNorm,
    /// The norm after the token mixer.
    MixerPostNorm,
    /// The query projection from the residual stream.
    Query,
    /// The key projection.
    Key,
    /// The value projection.
    Value,
    /// The norm on each query head.
    QueryNorm,
    /// The norm on each key head.
    KeyNorm,
    /// The projection to the gates of the attention output.
    AttentionGate,
    /// The sink logit of each attention head.
    AttentionSinks,
    /// The norm before the attention output projection.
    AttentionSubNorm,
    /// The attention output projection.
    AttentionOutput,

    /// MLA's projection to the compressed query.
    QueryDown,
    /// MLA's norm on the compressed query.
    CompressedQueryNorm,
    /// MLA's projection from the compressed query to query heads.
    QueryUp,
    /// MLA's projection to the latent and the RoPE key.
    KvDown,
    /// MLA's norm on the latent.
    CompressedKvNorm,
    /// MLA's projection from the latent to key and value heads.
    KvUp,
    /// The key rows of `KvUp`, transposed for each head. GGUF files store this and `ValueUp` instead of `KvUp`.
    TransposedKeyUp,
    /// The value rows of `KvUp`.
    ValueUp,
    /// The indexer's query projection.
    IndexerQuery,
    /// The indexer's key projection.
    IndexerKey,
    /// The indexer's projection to a weight for each head.
    IndexerHeadWeights,
    /// The norm on each query head of the block indexer.
    IndexerQueryNorm,
    /// The weight of the norm on the indexer's key.
    IndexerKeyNorm,
    /// The bias of the LayerNorm on the indexer's key.
    IndexerKeyNormBias,

    /// A tensor of a recurrent token mixer.
    Recurrent(RecurrentTensor),

    /// The norm before the feed-forward network.
    FeedForwardPreNorm,
    /// The norm after the feed-forward network.
    FeedForwardPostNorm,
    /// A projection of a dense MLP.
    Mlp(MlpProjection),
    /// The norm before the down projection of a dense MLP.
    MlpSubNorm,
    /// The MoE router.
    Router,
    /// The bias on the router's scores, which affects only the selection of experts.
    RouterBias,
    /// The router's own norm.
    RouterNorm,
    /// The scale on each routed expert's weight.
    ExpertScales,
    /// The routed experts' own pre-norm.
    ExpertsPreNorm,
    /// The norm on the sum of the routed experts.
    ExpertsPostNorm,
    /// The projection to the latent input of the routed experts.
    LatentDown,
    /// The projection from the latent sum of the routed experts.
    LatentUp,
    /// The projection to the logit of the gate on the shared expert.
    SharedExpertGate,
    /// The norm on the output of the shared expert.
    SharedExpertPostNorm,
    /// A projection of the shared expert.
    SharedExpert(MlpProjection),
    /// A projection of a routed expert.
    Expert(MlpProjection),
}

/// Identifies one tensor of a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorId {
    /// The function of the tensor.
    pub role: TensorRole,
    /// The layer, or `None` for the embeddings, the final norm and the LM head.
    pub layer_index: Option<usize>,
    /// The routed expert if `role` is [`TensorRole::Expert`], or the shard of an n-gram table.
    pub expert_index: Option<usize>,
    /// Whether this is the bias of the projection that `role` names.
    pub is_bias: bool,
}

impl TensorId {
    /// Identifies a tensor outside the decoder layers.
    pub fn global(role: TensorRole) -> Self {
        Self { role, layer_index: None, expert_index: None, is_bias: false }
    }

    /// Identifies a tensor of a layer.
    pub fn in_layer(layer_index: usize, role: TensorRole) -> Self {
        Self { layer_index: Some(layer_index), ..Self::global(role) }
    }

    /// Identifies a projection of a routed expert.
    pub fn in_expert(layer_index: usize, expert_index: usize, projection: MlpProjection) -> Self {
        Self { expert_index: Some(expert_index), ..Self::in_layer(layer_index, TensorRole::Expert(projection)) }
    }

    /// Identifies the bias of this projection.
    pub fn to_bias(self) -> Self {
        Self { is_bias: true, ..self }
    }

    /// Expands `pattern`, a name from a [`TensorName`], to the full name of this tensor in a safetensors checkpoint.
    pub(crate) fn expand_name(self, pattern: &str) -> String {
        self.expand_name_with_prefix(LAYER_PREFIX, pattern)
    }

    /// Like [`Self::expand_name`], for a GGUF file.
    pub(crate) fn expand_gguf_name(self, pattern: &str) -> String {
        self.expand_name_with_prefix(GGUF_LAYER_PREFIX, pattern)
    }

    fn expand_name_with_prefix(self, layer_prefix: &str, pattern: &str) -> String {
        let mut name = match self.layer_index {
            Some(layer_index) => format!("{layer_prefix}{layer_index}.{pattern}"),
            None => pattern.to_owned(),
        };
        if let Some(expert_index) = self.expert_index {
            name = name.replace(EXPERT_PLACEHOLDER, &expert_index.to_string());
        }
        if self.is_bias {
            name += ".bias";
        }
        name
    }
}

/// Returns the layer index in the name of a safetensors or GGUF tensor, if it has one.
pub fn parse_layer_index(name: &str) -> Option<usize> {
    name.strip_prefix(LAYER_PREFIX).or(name.strip_prefix(GGUF_LAYER_PREFIX))?.split('.').next()?.parse().ok()
}

/// Replaces the layer prefix of `name`, a tensor of a layer in a safetensors checkpoint, with `prefix`.
pub fn replace_layer_prefix(name: &str, prefix: &str) -> String {
    let suffix = name.strip_prefix(LAYER_PREFIX).and_then(|indexed_name| indexed_name.split_once('.'));
    format!("{prefix}{}", suffix.expect("the name has a layer prefix").1)
}

/// One row of a [`TensorTable`].
///
/// A matrix is named by its module, and a vector by its full name. Names in a layer omit the layer prefix.
#[derive(Clone, Copy, Debug)]
pub struct TensorName {
    role: TensorRole,
    /// The name in transformers, which lowbit's own checkpoints also use.
    name: &'static str,
    aliases: &'static [Alias],
    gguf_name: Option<&'static str>,
    gguf_aliases: &'static [Alias],
    gguf_transform: Option<GgufTransform>,
}

impl TensorName {
    pub const fn new(role: TensorRole, name: &'static str) -> Self {
        Self { role, name, aliases: &[], gguf_name: None, gguf_aliases: &[], gguf_transform: None }
    }

    /// Sets the name in GGUF files, which stack all experts of a layer in one tensor.
    pub const fn with_gguf(self, gguf_name: &'static str) -> Self {
        Self { gguf_name: Some(gguf_name), ..self }
    }

    /// Sets the other layouts in safetensors checkpoints. They take precedence over the name.
    pub const fn with_aliases(self, aliases: &'static [Alias]) -> Self {
        Self { aliases, ..self }
    }

    /// Sets the other layouts in GGUF files. They take precedence over the GGUF name, which need not be set.
    pub const fn with_gguf_aliases(self, gguf_aliases: &'static [Alias]) -> Self {
        Self { gguf_aliases, ..self }
    }

    /// Sets the function that llama.cpp's converter applies to this vector. A norm's unit offset is implied by its spec.
    pub const fn with_gguf_transform(self, transform: GgufTransform) -> Self {
        Self { gguf_transform: Some(transform), ..self }
    }
}

/// The tensor names of a family.
#[derive(Debug)]
pub struct TensorTable {
    /// The table that supplies the roles that `rows` lacks.
    pub(crate) base: Option<&'static TensorTable>,
    pub(crate) rows: &'static [TensorName],
}

impl TensorTable {
    /// Returns the name of a tensor in transformers and in lowbit's own checkpoints.
    ///
    /// # Panics
    ///
    /// Panics if the family has no tensor with that role.
    pub(crate) fn get_name(&self, id: TensorId) -> String {
        id.expand_name(self.find_row(id.role).name)
    }

    /// Returns the name of a tensor in GGUF files, or `None` if the table has no GGUF name for its role.
    pub(crate) fn get_gguf_name(&self, id: TensorId) -> Option<String> {
        self.find_row(id.role).gguf_name.map(|pattern| id.expand_gguf_name(pattern))
    }

    /// Returns the layout in which `role` is exported. GGUF prefers the plain name, and safetensors a published or
    /// fused one.
    ///
    /// # Panics
    ///
    /// Panics if `is_gguf` is set and the table has no GGUF layout for `role`.
    pub(crate) fn select_export_layout(&self, role: TensorRole, is_gguf: bool) -> StorageLayout {
        let mut layouts = self.iter_layouts(role, is_gguf);
        let layout = if is_gguf { layouts.last() } else { layouts.find(|layout| layout.stacking.is_none()) };
        layout.unwrap_or_else(|| panic!("the family's tensor table has no GGUF name for {role:?}"))
    }

    /// Iterates over the layouts that a checkpoint may use for `role`: the aliases, and then the plain name.
    pub(crate) fn iter_layouts(&self, role: TensorRole, is_gguf: bool) -> impl Iterator<Item = StorageLayout> + Clone {
        let row = self.find_row(role);
        let aliases = if is_gguf { row.gguf_aliases } else { row.aliases };
        let name = if is_gguf { row.gguf_name } else { Some(row.name) };
        let stacking = (is_gguf && matches!(role, TensorRole::Expert(_))).then_some(Stacking::OutputMajor);
        let plain_layout = name.map(|pattern| StorageLayout { pattern, fusion: None, stacking });
        aliases.iter().map(|alias| alias.to_layout()).chain(plain_layout)
    }

    pub(crate) fn get_gguf_transform(&self, role: TensorRole) -> Option<GgufTransform> {
        self.find_row(role).gguf_transform
    }

    fn find_row(&self, role: TensorRole) -> &'static TensorName {
        let mut rows = std::iter::successors(Some(self), |table| table.base).flat_map(|table| table.rows);
        rows.find(|row| row.role == role).unwrap_or_else(|| panic!("the family's tensor table has no row for {role:?}"))
    }
}
