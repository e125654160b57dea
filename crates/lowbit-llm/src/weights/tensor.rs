//! One tensor of a model: its identity, its names and its stored data.

use std::sync::Arc;

use lowbit_formats::checkpoint::StoredMatrix;
use lowbit_formats::{InputTransform, MatrixInfo, QuantizedView, Result};

use crate::spec::{GgufTransform, TensorId, TensorRole, TensorTable};

/// The category of a tensor, which determines how it is quantized and reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TensorKind {
    /// A layer matrix that every token runs.
    Projection,
    /// A matrix of a routed expert.
    Expert,
    /// A small matrix that is never quantized. An error in an MoE router or an indexer changes a selection, and one in a
    /// hyper-connection or in the projection to per-layer embeddings reaches every later layer.
    Router,
    /// The token embeddings, unless they are tied to the LM head.
    Embedding,
    /// A further embedding table, whose rows are read from its file on demand.
    LookupTable,
    /// The matrix that produces logits.
    LmHead,
    /// A norm weight, a bias, or another small float tensor of any rank, which is read as one row.
    Vector,
}

impl TensorKind {
    /// Returns whether quantization applies to tensors of this kind.
    pub fn is_quantizable(self) -> bool {
        !matches!(self, Self::Vector | Self::Router)
    }

    /// Returns whether this is a quantizable matrix inside a decoder layer.
    pub fn is_layer_matrix(self) -> bool {
        matches!(self, Self::Projection | Self::Expert)
    }
}

/// A matrix or vector of a model.
#[derive(Clone)]
pub struct Tensor {
    /// The tensor's role and position in the model.
    pub id: TensorId,
    /// The name in transformers: the module of a matrix, or the full name of a vector.
    pub name: String,
    /// The tensor names of the model's family.
    pub table: &'static TensorTable,
    /// The tensor's category.
    pub kind: TensorKind,
    /// The shape, and the format after loading. An NVFP4 tensor scale is not known until [`Tensor::open`].
    pub info: MatrixInfo,
    /// The shape in transformers.
    pub shape: Vec<usize>,
    /// The function that GGUF files apply to the values. `stored` has the values without it.
    pub gguf_transform: Option<GgufTransform>,
    /// The data in the checkpoint.
    pub stored: StoredMatrix,
}

impl Tensor {
    /// Returns the token embeddings.
    ///
    /// # Panics
    ///
    /// Panics if `tensors` does not contain them.
    pub fn find_embedding(tensors: &[Self]) -> &Self {
        tensors.iter().find(|tensor| tensor.id.role == TensorRole::Embedding).expect("the list has the embeddings")
    }

    /// Opens the rows for reading in the format of `info`.
    pub fn open(&self) -> Result<QuantizedView> {
        QuantizedView::new(self.stored.clone(), self.info.format)
    }

    /// Returns the transform of the inputs with which the stored codes can be used in the format of `info`, if they
    /// need one. [`Tensor::open`] returns weights that need none.
    pub fn find_input_transform(&self) -> Option<Arc<InputTransform>> {
        let form = self.stored.find_quantized_form(self.info.format)?;
        form.input_transform.filter(|_| allows_input_transform(self.id, self.kind))
    }

    /// Like [`Tensor::open`], for inputs that have been through `transform`.
    pub fn open_transformed(&self, transform: &InputTransform) -> Result<QuantizedView> {
        QuantizedView::new_transformed(self.stored.clone(), self.info.format, transform)
    }
}

/// Returns whether a tensor is used by a linear layer or an embedding lookup. The MoE and MLA operations multiply
/// their matrices themselves, and cannot transform their inputs.
pub(super) fn allows_input_transform(id: TensorId, kind: TensorKind) -> bool {
    matches!(kind, TensorKind::Projection | TensorKind::Embedding | TensorKind::LmHead)
        && !matches!(id.role, TensorRole::KvUp | TensorRole::TransposedKeyUp | TensorRole::ValueUp)
}
