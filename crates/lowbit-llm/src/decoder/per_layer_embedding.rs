//! Loads and runs per-layer embeddings.
//!
//! Each layer projects the token embeddings itself, so that the layers after the last KV cache update do that only for
//! the rows that need logits.

use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use lowbit_compute::{Activation, Columns, Device, Epilogue, Linear, Product, RmsNorm};
use lowbit_formats::{Result, WeightSource};

use super::activations::Activations;
use super::layer_loader::LayerLoader;
use super::layer_ops::LayerOps;
use super::lookup_table::LookupTable;
use super::output_projection::OutputProjection;
use crate::spec::{PerLayerTensor, TensorId, TensorRole as Role};

/// The weights of one layer.
pub struct PerLayerEmbedding<D: Device> {
    /// The layer's columns of the table.
    columns: Range<usize>,
    hidden_size: usize,
    input_projection: D::Matrix,
    input_norm: RmsNorm<D>,
    gate: D::Matrix,
    activation: Activation,
    output: OutputProjection<D>,
}

/// The activations of per-layer embeddings.
#[derive(Default)]
pub struct PerLayerBuffers<B> {
    /// The token embeddings: `[tokens, hidden_size]`.
    pub embeddings: B,
    /// Each token's row of the table: `[tokens, layers * size]`.
    pub table_rows: B,
    /// The input of the current layer: `[tokens, size]`.
    layer_input: B,
    /// The projected token embeddings, and then the gates: `[tokens, size]`.
    projected: B,
    /// The input of the output projection: `[tokens, size]`.
    pub gated_input: B,
}

impl<D: Device> LayerLoader<'_, D> {
    /// Opens the table of per-layer embeddings, if the model has them.
    pub fn open_per_layer_table(&self) -> Result<Option<LookupTable>> {
        let id = TensorId::global(Role::PerLayer(PerLayerTensor::Table));
        self.spec.per_layer_embedding.map(|_| LookupTable::open(&[self.find_tensor(id)?])).transpose()
    }

    /// Loads a layer's part of the per-layer embeddings, if the model has them.
    pub fn load_per_layer_embedding(&self, layer_index: usize) -> Result<Option<PerLayerEmbedding<D>>> {
        let Some(spec) = self.spec.per_layer_embedding else { return Ok(None) };
        let make_id = |tensor| TensorId::in_layer(layer_index, Role::PerLayer(tensor));
        let make_global_id = |tensor| TensorId::global(Role::PerLayer(tensor));
        let hidden_size = self.spec.hidden_size;
        let columns = layer_index * spec.size..(layer_index + 1) * spec.size;

        let all_projections = self.find_tensor(make_global_id(PerLayerTensor::InputProjection))?.open()?;
        Ok(Some(PerLayerEmbedding {
            input_projection: self.matrix_loader.load_rows(&[all_projections.read_rows(columns.clone())?])?,
            input_norm: self.load_norm(make_global_id(PerLayerTensor::InputNorm), spec.norm, spec.size)?,
            gate: self.load_projections(&[make_id(PerLayerTensor::Gate)], false)?,
            output: OutputProjection {
                post_norm: Some(self.load_norm(make_id(PerLayerTensor::OutputNorm), spec.norm, hidden_size)?),
                ..OutputProjection::new(self.load_projections(&[make_id(PerLayerTensor::Output)], false)?)
            },
            activation: spec.activation,
            columns,
            hidden_size,
        }))
    }
}

impl<D: Device> LayerOps<'_, D> {
    /// Sets `table_rows` to the rows `token_ids` of `table`.
    pub fn upload_per_layer_rows(
        &self,
        table: &LookupTable,
        token_ids: &[u32],
        buffers: &mut PerLayerBuffers<D::Buffer>,
    ) -> Result<()> {
        let rows = table.read_rows(&Vec::from_iter(token_ids.iter().map(|&id| id as usize)))?;
        self.device.upload(&rows, table.column_count(), &mut buffers.table_rows);
        Ok(())
    }

    /// Computes the layer's input for each token, and updates the residual stream with it.
    pub fn apply_per_layer_embedding(&self, block: &PerLayerEmbedding<D>, activations: &mut Activations<D>) {
        let device = self.device;
        let size = block.columns.len();
        let Activations { residual, post_norm_input, per_layer, .. } = activations;
        let PerLayerBuffers { embeddings, table_rows, layer_input, projected, gated_input } =
            per_layer.get_or_insert_default();

        // layer_input = sqrt(size) * table_row + norm(projection(embedding) / sqrt(hidden_size))
        let table_slice = Product::new(Columns::new(&*table_rows, block.columns.clone()));
        device.apply_product(&Product { scale: (size as f32).sqrt(), ..table_slice }, layer_input);
        let output_scale = (block.hidden_size as f32).sqrt().recip();
        let projection = Linear { output_scale, ..self.build_linear(None, &block.input_projection) };
        device.apply_linear(&projection, embeddings, projected);
        device.add_rms_norm(&block.input_norm, projected, 1.0, layer_input);

        // gated_input = activation(gate(residual)) * layer_input / sqrt(2)
        let gate = Linear { epilogue: Epilogue::Activation(block.activation), ..self.build_linear(None, &block.gate) };
        device.apply_linear(&gate, residual, projected);
        let gated = Product {
            factor: Some(Columns::new(&*layer_input, 0..size)),
            scale: FRAC_1_SQRT_2,
            ..Product::new(Columns::new(&*projected, 0..size))
        };
        device.apply_product(&gated, gated_input);
        self.add_to_residual(&block.output, gated_input, post_norm_input, residual);
    }
}
