//! Lists the tensors of a dense MLP.

use lowbit_formats::Result;

use super::{MatrixShape, TensorList};
use crate::spec::{MlpProjection, MlpSpec, TensorRole as Role};

impl TensorList<'_> {
    pub(super) fn add_mlp(&mut self, mlp: &MlpSpec, get_role: fn(MlpProjection) -> Role) -> Result<()> {
        let hidden_size = self.files.config.hidden_size;
        for &projection in mlp.get_projections() {
            let shape = MatrixShape::from_mlp_projection(projection, hidden_size, mlp.intermediate_size);
            self.add_projection(get_role(projection), shape, mlp.has_bias)?;
        }
        self.add_norm(Role::MlpSubNorm, mlp.sub_norm, mlp.intermediate_size)
    }
}
