//! Lists the tensors of a hyper-connection.

use lowbit_formats::Result;

use super::{MatrixShape, TensorList};
use crate::spec::{HyperConnectionSite, HyperConnectionTensor, TensorRole as Role};
use crate::weights::TensorKind;

impl TensorList<'_> {
    /// Adds the hyper-connection of `site`, if the model has hyper-connections.
    pub(super) fn add_hyper_connection(&mut self, site: HyperConnectionSite) -> Result<()> {
        let Some(spec) = self.files.config.hyper_connection else { return Ok(()) };
        let residual_size = self.files.config.compute_residual_size();
        let get_role = |tensor| Role::HyperConnection(site, tensor);

        self.add_norm(get_role(HyperConnectionTensor::Norm), Some(spec.norm), residual_size)?;
        let kind = TensorKind::Router;
        self.add_matrix(get_role(HyperConnectionTensor::Down), kind, MatrixShape::new(spec.rank, residual_size))?;
        self.add_matrix(get_role(HyperConnectionTensor::Up), kind, MatrixShape::new(residual_size, spec.rank))?;
        if site != HyperConnectionSite::LmHead {
            let shape = MatrixShape::new(spec.stream_count, residual_size);
            self.add_matrix(get_role(HyperConnectionTensor::Injection), kind, shape)?;
        }
        Ok(())
    }
}
