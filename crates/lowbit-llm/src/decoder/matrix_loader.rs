//! Copies matrices and vectors to a device.

use lowbit_compute::{AllocationKind, Device, Expert, ExpertProjections, Projection};
use lowbit_formats::{QuantizedRows, QuantizedView, Result, WeightSource};
use rayon::prelude::*;

use crate::weights::Tensor;

/// A linear projection that has not been loaded yet.
pub struct ProjectionSource<'a> {
    pub weight: &'a Tensor,
    pub bias: Option<Vec<f32>>,
}

impl<'a> From<&'a Tensor> for ProjectionSource<'a> {
    fn from(weight: &'a Tensor) -> Self {
        Self { weight, bias: None }
    }
}

/// A routed expert that has not been loaded yet.
pub struct ExpertSource {
    /// `None` for an ungated expert.
    pub gate: Option<ExpertProjectionSource>,
    pub up: ExpertProjectionSource,
    pub down: ExpertProjectionSource,
}

/// A [`ProjectionSource`] that outlives the list of tensors. Its bias is read together with its weight.
pub struct ExpertProjectionSource {
    pub weight: Tensor,
    pub bias: Option<Box<Tensor>>,
}

impl ExpertSource {
    /// Returns the size of the expert after loading.
    pub fn compute_byte_count(&self) -> usize {
        let projections = self.gate.iter().chain([&self.up, &self.down]);
        projections.map(|projection| projection.weight.info.byte_count()).sum()
    }
}

impl ExpertProjectionSource {
    fn read_source(&self) -> Result<ProjectionSource<'_>> {
        let read_values = |bias: &Tensor| bias.open()?.read_rows(0..1).map(|row| row.dequantize());
        Ok(ProjectionSource { weight: &self.weight, bias: self.bias.as_deref().map(read_values).transpose()? })
    }

    fn open_projection(&self) -> Result<OpenProjection> {
        Ok(OpenProjection { weights: self.weight.open()?, bias: self.read_source()?.bias })
    }
}

/// The data that a [`Projection`] borrows.
struct OpenProjection {
    weights: QuantizedView,
    bias: Option<Vec<f32>>,
}

impl OpenProjection {
    fn to_projection(&self) -> Projection<'_> {
        Projection { bias: self.bias.as_deref(), ..Projection::new(&self.weights) }
    }
}

pub struct MatrixLoader<'a, D> {
    pub device: &'a D,
    /// Whether matrices with an `input_scale` quantize their inputs to NVFP4.
    pub quantizes_activations: bool,
    pub allocation_kind: AllocationKind,
}

impl<D: Device> MatrixLoader<'_, D> {
    /// Loads projections of the same input as one matrix, whose output is the concatenation of theirs.
    pub fn load_fused(&self, sources: &[ProjectionSource]) -> Result<D::Matrix> {
        let transform = sources.iter().find_map(|source| source.weight.find_input_transform());
        let open_view = |source: &ProjectionSource| match &transform {
            Some(transform) => source.weight.open_transformed(transform),
            None => source.weight.open(),
        };
        let views = sources.iter().map(open_view).collect::<Result<Vec<_>>>()?;
        let projections = sources.iter().zip(&views).map(|(source, view)| {
            let input_scale = if self.quantizes_activations { source.weight.stored.read_input_scale()? } else { None };
            Ok(Projection { weights: view, bias: source.bias.as_deref(), input_scale })
        });
        let matrix = self.device.load_matrix(&projections.collect::<Result<Vec<_>>>()?, self.allocation_kind)?;
        match transform {
            Some(transform) => self.device.add_input_transform(matrix, &transform),
            None => Ok(matrix),
        }
    }

    /// Loads matrices that are already in host memory as one matrix.
    pub fn load_rows(&self, matrices: &[QuantizedRows]) -> Result<D::Matrix> {
        let projections = Vec::from_iter(matrices.iter().map(|rows| Projection::new(rows)));
        self.device.load_matrix(&projections, self.allocation_kind)
    }

    pub fn load_expert(&self, source: &ExpertSource) -> Result<Expert<D>> {
        let gate_up = source.gate.iter().chain([&source.up]).map(ExpertProjectionSource::read_source);
        Ok(Expert {
            gate_up: self.load_fused(&gate_up.collect::<Result<Vec<_>>>()?)?,
            down: self.load_fused(&[source.down.read_source()?])?,
        })
    }

    /// Loads all experts of a layer together. Returns `None` if the device does not benefit from that.
    pub fn load_stacked_experts(&self, sources: &[ExpertSource]) -> Result<Option<D::StackedExperts>> {
        let open_expert = |ExpertSource { gate, up, down }: &ExpertSource| {
            let gate = gate.as_ref().map(ExpertProjectionSource::open_projection).transpose()?;
            Ok((gate, up.open_projection()?, down.open_projection()?))
        };
        let experts = sources.par_iter().map(open_expert).collect::<Result<Vec<_>>>()?;
        let projections = Vec::from_iter(experts.iter().map(|(gate, up, down)| ExpertProjections {
            gate: gate.as_ref().map(OpenProjection::to_projection),
            up: up.to_projection(),
            down: down.to_projection(),
        }));
        self.device.load_stacked_experts(&projections)
    }

    /// Uploads `values` as a buffer with one row.
    pub fn upload_vector(&self, values: &[f32]) -> D::Buffer {
        let mut buffer = D::Buffer::default();
        self.device.upload(values, values.len(), &mut buffer);
        buffer
    }
}
