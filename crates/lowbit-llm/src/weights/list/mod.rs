//! Finds the tensors that a [`ModelSpec`] requires in a checkpoint, and checks their shapes before any data is read.

mod folded_heads;
mod gqa;
mod hyper_connection;
mod layer;
mod locate;
mod mla;
mod mlp;
mod moe;
mod mtp;
mod ngram_embedding;
mod per_layer_embedding;
mod recurrent;

use lowbit_formats::checkpoint::{StoredMatrix, is_media_tensor};
use lowbit_formats::{Error, Format, MatrixInfo, Result, WeightSource};

use super::files::ModelFiles;
use super::gguf_import::ROPE_TENSORS;
use super::quant::Quant;
use super::tensor::{Tensor, TensorKind, allows_input_transform};
use crate::spec::{
    GgufTransform, HyperConnectionSite, LayerSpec, MlpProjection, NormSpec, TensorId, TensorRole as Role, TensorTable,
    parse_layer_index, replace_layer_prefix,
};
use locate::invert_gguf_transform;

/// Top-level modules that only read the decoder's output: the value and reward heads of reinforcement learning, and
/// draft heads for multi-token prediction.
const AUXILIARY_HEADS: [&str; 7] = ["v_head", "value_head", "reward_head", "score", "classifier", "mtp", "medusa_head"];
/// Buffers that training frameworks save with a module, and that inference recomputes or does not need.
const BUFFER_SUFFIXES: [&str; 4] =
    ["rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached", "._extra_state"];

impl ModelFiles {
    /// Lists every tensor of the model, each with the format that it has after loading.
    ///
    /// If `is_precise` is set and `quant` is `None`, the formats keep the weights exactly. A missing tensor is an error,
    /// and so is a tensor in the checkpoint that the model does not use, unless it cannot affect the logits.
    pub fn list_tensors(&self, quant: Option<Quant>, is_precise: bool) -> Result<Vec<Tensor>> {
        let spec = &self.config;
        if quant == Some(Quant::Hybrid) && spec.find_moe().is_none() {
            return Err(Error::file(
                &self.path,
                "the hybrid format is for models with experts, but this model is dense",
            ));
        }

        let mut list = TensorList::new(self, quant, is_precise);
        for (layer_index, layer) in spec.layers.iter().enumerate() {
            list.layer_index = Some(layer_index);
            list.layer = Some(layer);
            list.add_layer(layer)?;
        }
        list.layer_index = None;
        list.layer = None;
        if let Some(per_layer_embedding) = &spec.per_layer_embedding {
            list.add_per_layer_inputs(per_layer_embedding)?;
        }
        list.add_hyper_connection(HyperConnectionSite::LmHead)?;
        list.add_norm(Role::FinalNorm, spec.get_final_norm(), spec.hidden_size)?;
        let stored_lm_head = list.add_embedding_and_lm_head()?;

        let mtp_layers = spec.layers.len()..spec.layers.len() + spec.mtp_layer_count;
        let used_tensors = list.tensors.iter().map(|tensor| &tensor.stored).chain(&stored_lm_head);
        self.checkpoint.reject_unused_tensors(used_tensors, |stored_name| {
            let name = self.prefixes.to_table_name(stored_name);
            parse_layer_index(&name).is_some_and(|layer_index| mtp_layers.contains(&layer_index))
                || is_training_tensor(&name)
                || list.is_ignored(stored_name)
                || is_media_tensor(stored_name)
                || (self.is_gguf() && ROPE_TENSORS.contains(&stored_name))
        })?;
        Ok(list.tensors)
    }
}

/// Returns whether the tensor `name` is left over from training, and cannot affect the logits.
fn is_training_tensor(name: &str) -> bool {
    name.split_once('.').is_some_and(|(module, _)| AUXILIARY_HEADS.contains(&module))
        || BUFFER_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

#[derive(Clone, Copy)]
struct MatrixShape {
    row_count: usize,
    column_count: usize,
}

impl MatrixShape {
    fn new(row_count: usize, column_count: usize) -> Self {
        Self { row_count, column_count }
    }

    fn from_mlp_projection(projection: MlpProjection, hidden_size: usize, intermediate_size: usize) -> Self {
        match projection {
            MlpProjection::Gate | MlpProjection::Up => Self::new(intermediate_size, hidden_size),
            MlpProjection::Down => Self::new(hidden_size, intermediate_size),
        }
    }
}

/// A list of tensors under construction. Its order determines the layout of quantized checkpoints and resume files.
struct TensorList<'a> {
    files: &'a ModelFiles,
    table: &'static TensorTable,
    quant: Option<Quant>,
    is_precise: bool,
    /// The index of `layer`.
    layer_index: Option<usize>,
    /// The layer that tensors are being added to.
    layer: Option<&'a LayerSpec>,
    /// If set, it replaces the layer's prefix in the names of a safetensors checkpoint.
    layer_prefix: Option<&'static str>,
    tensors: Vec<Tensor>,
    /// The stored names of the modules and vectors that the checkpoint may have, though the model does not use them.
    ignored_names: Vec<String>,
}

impl<'a> TensorList<'a> {
    fn new(files: &'a ModelFiles, quant: Option<Quant>, is_precise: bool) -> Self {
        let table = files.config.get_family().tensors;
        Self {
            files,
            table,
            quant,
            is_precise,
            layer_index: None,
            layer: None,
            layer_prefix: None,
            tensors: Vec::new(),
            ignored_names: Vec::new(),
        }
    }

    /// Adds the embeddings, and the LM head unless it equals them. Returns the LM head if the checkpoint stores one.
    fn add_embedding_and_lm_head(&mut self) -> Result<Option<StoredMatrix>> {
        let spec = &self.files.config;
        let shape = MatrixShape::new(spec.vocab_size, spec.hidden_size);
        let embedding_id = TensorId::global(Role::Embedding);
        let lm_head_id = TensorId::global(Role::LmHead);

        // As in transformers, a stored LM head that differs from the embeddings is used even if the config ties them.
        let has_lm_head = !spec.has_tied_embeddings || self.has_matrix(lm_head_id, shape.row_count);
        let embedding = self.find_matrix(embedding_id, shape)?;
        let lm_head = has_lm_head.then(|| self.find_matrix(lm_head_id, shape)).transpose()?;
        match &lm_head {
            Some(lm_head) if !lm_head.has_same_bytes(&embedding)? => {
                self.push_tensor(embedding_id, TensorKind::Embedding, embedding, self.quant)?;
                self.push_tensor(lm_head_id, TensorKind::LmHead, lm_head.clone(), self.quant)?;
            }
            _ => self.push_tensor(embedding_id, TensorKind::LmHead, embedding, self.quant)?,
        }
        Ok(lm_head)
    }

    fn add_projection(&mut self, role: Role, shape: MatrixShape, has_bias: bool) -> Result<()> {
        self.add_matrix(role, TensorKind::Projection, shape)?;
        if has_bias { self.add_vector_by_id(self.make_id(role).to_bias(), shape.row_count) } else { Ok(()) }
    }

    fn add_matrix(&mut self, role: Role, kind: TensorKind, shape: MatrixShape) -> Result<()> {
        let id = self.make_id(role);
        self.push_tensor(id, kind, self.find_matrix(id, shape)?, self.quant)
    }

    /// Adds the weight of `norm`, if there is a norm and it has a weight.
    fn add_norm(&mut self, role: Role, norm: Option<NormSpec>, channel_count: usize) -> Result<()> {
        let Some(norm) = norm.filter(|norm| norm.has_weight) else { return Ok(()) };
        let transform = norm.has_unit_offset.then_some(GgufTransform::UnitOffset);
        self.add_transformed_vector(self.make_id(role), &[channel_count], transform)
    }

    fn add_vector(&mut self, role: Role, length: usize) -> Result<()> {
        self.add_array(role, &[length])
    }

    /// Adds a float tensor of any rank, such as a convolution's weights, as a vector. `shape` is that in transformers.
    fn add_array(&mut self, role: Role, shape: &[usize]) -> Result<()> {
        self.add_transformed_vector(self.make_id(role), shape, self.table.get_gguf_transform(role))
    }

    fn add_vector_by_id(&mut self, id: TensorId, length: usize) -> Result<()> {
        self.add_transformed_vector(id, &[length], None)
    }

    fn add_transformed_vector(
        &mut self,
        id: TensorId,
        shape: &[usize],
        gguf_transform: Option<GgufTransform>,
    ) -> Result<()> {
        let mut stored = self.find_vector(id, shape)?;
        if let Some(transform) = gguf_transform.filter(|_| self.files.is_gguf()) {
            stored = invert_gguf_transform(&stored, transform)?;
        }
        let tensor = self.build_tensor(id, TensorKind::Vector, stored.info(), stored);
        self.tensors.push(Tensor { shape: shape.into(), gguf_transform, ..tensor });
        Ok(())
    }

    /// Selects the format that `stored` is loaded in, and appends it to the list.
    fn push_tensor(
        &mut self,
        id: TensorId,
        kind: TensorKind,
        stored: StoredMatrix,
        quant: Option<Quant>,
    ) -> Result<()> {
        let stored_format = stored.info().format;
        let format = match quant.map(Quant::format) {
            Some(requested) if kind.is_layer_matrix() => {
                if !stored_format.is_float() && stored_format != requested {
                    let message =
                        format!("is already {stored_format}; quantize the float model to {requested} instead");
                    return Err(stored.make_error(message));
                }
                requested
            }
            Some(_) if kind.is_quantizable() && stored_format.is_float() => Format::Int8,
            Some(_) if !Format::RTN_FORMATS.contains(&stored_format) => Format::Int8,
            Some(_) => match stored.select_runtime_format(false, false) {
                Format::BlockQuant(_) => Format::Int8,
                format => format,
            },
            None => stored.select_runtime_format(self.is_precise, allows_input_transform(id, kind)),
        };
        let info = MatrixInfo { format, ..stored.info() };
        self.tensors.push(self.build_tensor(id, kind, info, stored));
        Ok(())
    }

    fn build_tensor(&self, id: TensorId, kind: TensorKind, info: MatrixInfo, stored: StoredMatrix) -> Tensor {
        let shape = match kind {
            TensorKind::Vector => vec![info.column_count],
            _ => vec![info.row_count, info.column_count],
        };
        let name = self.apply_layer_prefix(self.table.get_name(id));
        Tensor { id, name, table: self.table, kind, info, shape, gguf_transform: None, stored }
    }

    fn apply_layer_prefix(&self, name: String) -> String {
        self.layer_prefix.map(|prefix| replace_layer_prefix(&name, prefix)).unwrap_or(name)
    }

    fn make_id(&self, role: Role) -> TensorId {
        TensorId { layer_index: self.layer_index, ..TensorId::global(role) }
    }
}
