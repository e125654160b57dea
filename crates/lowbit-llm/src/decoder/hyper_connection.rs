//! Loads and runs hyper-connections.
//!
//! The streams are kept in their own buffer. Before a sublayer, their mix is written to `residual`, so that the
//! sublayer runs as it would in any other model. Afterwards, the change in `residual` is added to the streams.

use lowbit_compute::{Activation, Columns, Device, Epilogue, Linear, Product, ProductSum, RmsNorm, SumAxis};
use lowbit_formats::Result;

use super::activations::Activations;
use super::layer_loader::LayerLoader;
use super::layer_ops::LayerOps;
use crate::spec::{HyperConnectionSite, HyperConnectionSpec, HyperConnectionTensor, TensorId, TensorRole as Role};

/// An injection weight is this times a sigmoid, so that it is 1 at a logit of 0.
const MAX_INJECTION_WEIGHT: f32 = 2.0;

pub struct HyperConnection<D: Device> {
    spec: HyperConnectionSpec,
    hidden_size: usize,
    norm: RmsNorm<D>,
    /// The down projection, fused with any projection to injection weights.
    down: D::Matrix,
    up: D::Matrix,
}

/// The activations of hyper-connections.
#[derive(Default)]
pub struct StreamBuffers<B> {
    /// The residual streams: `[tokens, stream_count * hidden_size]`.
    pub streams: B,
    /// The input of the current sublayer: `[tokens, hidden_size]`.
    pub sublayer_input: B,
    /// The output of [`HyperConnection::down`]: `[tokens, rank + stream_count]`.
    pub down_output: B,
    /// A temporary of the shape of `streams`.
    pub normalized: B,
    /// A temporary of the shape of `streams`.
    pub gates: B,
    /// `[tokens, rank]`.
    up_input: B,
}

impl<D: Device> LayerLoader<'_, D> {
    /// Loads the hyper-connection of `site`, if the model has hyper-connections.
    pub fn load_hyper_connection(
        &self,
        layer_index: Option<usize>,
        site: HyperConnectionSite,
    ) -> Result<Option<HyperConnection<D>>> {
        let Some(spec) = self.spec.hyper_connection else { return Ok(None) };
        let make_id = |tensor| TensorId { layer_index, ..TensorId::global(Role::HyperConnection(site, tensor)) };
        let mut down_ids = vec![make_id(HyperConnectionTensor::Down)];
        if site != HyperConnectionSite::LmHead {
            down_ids.push(make_id(HyperConnectionTensor::Injection));
        }
        Ok(Some(HyperConnection {
            spec,
            hidden_size: self.spec.hidden_size,
            norm: self.load_norm(make_id(HyperConnectionTensor::Norm), spec.norm, self.spec.compute_residual_size())?,
            down: self.load_projections(&down_ids, false)?,
            up: self.load_projections(&[make_id(HyperConnectionTensor::Up)], false)?,
        }))
    }
}

impl<D: Device> LayerOps<'_, D> {
    /// Sets each of `stream_count` streams to `residual`.
    pub fn expand_to_streams(&self, hidden_size: usize, stream_count: usize, activations: &mut Activations<D>) {
        let copy = Product::new(Columns::new(&activations.residual, 0..hidden_size));
        let streams = &mut activations.streams.get_or_insert_default().streams;
        self.device.apply_product(&Product { column_count: stream_count * hidden_size, ..copy }, streams);
    }

    /// Sets `residual` to the gated mean of the normalized streams. Without a `connection`, it does nothing.
    pub fn read_streams(&self, connection: Option<&HyperConnection<D>>, activations: &mut Activations<D>) {
        let Some(connection) = connection else { return };
        let device = self.device;
        let hidden_size = connection.hidden_size;
        let scale = (connection.spec.stream_count as f32).recip();
        let StreamBuffers { streams, sublayer_input, down_output, normalized, gates, up_input } =
            activations.streams.get_or_insert_default();

        // gates = sigmoid(up(silu(down(normalized) / stream_count)))
        device.apply_rms_norm(&connection.norm, hidden_size, streams, normalized);
        let down = Linear { output_scale: scale, ..self.build_linear(None, &connection.down) };
        device.apply_linear(&down, normalized, down_output);
        let low_rank = Product::new(Columns::new(&*down_output, 0..connection.spec.rank));
        device.apply_product(&Product { activation: Some(Activation::Silu), ..low_rank }, up_input);
        let epilogue = Epilogue::Activation(Activation::Sigmoid);
        device.apply_linear(&Linear { epilogue, ..self.build_linear(None, &connection.up) }, up_input, gates);

        let axis = SumAxis::AcrossGroups;
        let mean = ProductSum { left: &*gates, right: &*normalized, group_size: hidden_size, axis, scale };
        device.sum_products(&mean, sublayer_input);
        device.apply_product(&Product::new(Columns::new(&*sublayer_input, 0..hidden_size)), &mut activations.residual);
    }

    /// Adds to each stream what has been added to `residual` since [`Self::read_streams`], times the stream's weight.
    pub fn write_streams(&self, connection: Option<&HyperConnection<D>>, activations: &mut Activations<D>) {
        let Some(connection) = connection else { return };
        let hidden_size = connection.hidden_size;
        let HyperConnectionSpec { stream_count, rank, .. } = connection.spec;
        let StreamBuffers { streams, sublayer_input, down_output, .. } = activations.streams.get_or_insert_default();

        let input = Product::new(Columns::new(&*sublayer_input, 0..hidden_size));
        self.device.apply_product(&Product { scale: -1.0, accumulates: true, ..input }, &mut activations.residual);

        let injection_logits = Columns::new(&*down_output, rank..rank + stream_count).repeat_each(hidden_size);
        let injection = Product {
            activation: Some(Activation::Sigmoid),
            factor: Some(Columns::new(&activations.residual, 0..hidden_size)),
            scale: MAX_INJECTION_WEIGHT,
            accumulates: true,
            ..Product::new(injection_logits)
        };
        self.device.apply_product(&injection, streams);
    }
}
