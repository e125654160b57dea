//! Lists the tensors of the multi-token prediction (MTP) head.

use lowbit_formats::Result;

use super::{MatrixShape, TensorList};
use crate::spec::{LayerSpec, MtpSpec, MtpTensor, TensorRole as Role};
use crate::weights::{ModelFiles, Quant, Tensor, TensorKind};

impl ModelFiles {
    /// Lists the tensors of the MTP head, like [`Self::list_tensors`]. Their layer index follows that of the last layer.
    ///
    /// The list is empty if the checkpoint has no head. The head cannot affect the model's output, so a malformed one
    /// is logged as a warning and skipped.
    pub fn list_mtp_tensors(&self, quant: Option<Quant>, is_precise: bool) -> Vec<Tensor> {
        let Some((mtp, layer)) = self.config.mtp.zip(self.config.build_mtp_layer()) else { return Vec::new() };
        let mut list = TensorList::new(self, quant, is_precise);
        list.layer_index = Some(self.config.count_layers());
        list.layer = Some(&layer);
        match list.add_mtp_head(mtp, &layer) {
            Ok(()) => list.tensors,
            Err(error) => {
                tracing::warn!(%error, "skipping the checkpoint's multi-token prediction head");
                Vec::new()
            }
        }
    }
}

impl TensorList<'_> {
    /// Adds the head, unless the checkpoint lacks its projection.
    fn add_mtp_head(&mut self, mtp: MtpSpec, layer: &LayerSpec) -> Result<()> {
        let hidden_size = self.files.config.hidden_size;
        let norm = Some(self.files.config.final_norm);
        let layer_table = std::mem::replace(&mut self.table, mtp.tensors);

        self.layer_prefix = mtp.prefixes.map(|prefixes| prefixes.input);
        let projection = Role::Mtp(MtpTensor::Projection);
        if !self.has_matrix(self.make_id(projection), hidden_size) {
            return Ok(());
        }
        self.add_matrix(projection, TensorKind::Projection, MatrixShape::new(hidden_size, 2 * hidden_size))?;
        self.add_norm(Role::Mtp(MtpTensor::EmbeddingNorm), norm, hidden_size)?;
        self.add_norm(Role::Mtp(MtpTensor::HiddenNorm), norm, hidden_size)?;
        self.layer_prefix = mtp.prefixes.map(|prefixes| prefixes.final_norm);
        self.add_norm(Role::Mtp(MtpTensor::FinalNorm), norm, hidden_size)?;

        self.table = layer_table;
        self.layer_prefix = mtp.prefixes.map(|prefixes| prefixes.token_mixer);
        self.add_layer(&LayerSpec { feed_forward: None, ..layer.clone() })?;
        self.layer_prefix = mtp.prefixes.map(|prefixes| prefixes.feed_forward);
        self.add_layer(&LayerSpec { token_mixer: None, ..layer.clone() })
    }
}
