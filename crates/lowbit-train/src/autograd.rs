//! Reverse-mode automatic differentiation over row-major `f32` matrices.
//!
//! This module only records the graph. Each operation supplies its own fused, multithreaded forward and backward
//! kernels through [`Tensor::from_operation`].

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use faer::MatRef;

use crate::kernels::{add_scaled, view_matrix};

static NEXT_TENSOR_ID: AtomicU64 = AtomicU64::new(0);

/// Maps the gradient of an operation's output to the gradient of each of its inputs.
type BackwardFunction = dyn Fn(&[f32]) -> Vec<Vec<f32>> + Send + Sync;

/// An immutable matrix and the operation that produced it. Clones share the values.
#[derive(Clone)]
pub struct Tensor(Arc<Node>);

struct Node {
    id: u64,
    values: Vec<f32>,
    column_count: usize,
    inputs: Vec<Tensor>,
    /// `None` for a leaf.
    backward: Option<Box<BackwardFunction>>,
}

/// The gradients of the leaves of a graph, by tensor ID.
pub struct Gradients(HashMap<u64, Vec<f32>>);

impl Gradients {
    /// Removes and returns the gradient of `leaf`, or returns `None` if the loss does not depend on it.
    pub fn take(&mut self, leaf: &Tensor) -> Option<Vec<f32>> {
        self.0.remove(&leaf.0.id)
    }

    fn accumulate(&mut self, tensor: &Tensor, gradient: Vec<f32>) {
        assert_eq!(gradient.len(), tensor.values().len(), "a gradient must have the size of its tensor");
        match self.0.entry(tensor.0.id) {
            Entry::Occupied(mut sum) => add_scaled(sum.get_mut(), &gradient, 1.0),
            Entry::Vacant(slot) => _ = slot.insert(gradient),
        }
    }
}

impl Tensor {
    /// Creates a leaf from row-major `values`.
    pub fn new(values: Vec<f32>, column_count: usize) -> Self {
        Self::from_parts(values, column_count, Vec::new(), None)
    }

    /// Records `values` as the output of an operation on `inputs`. `backward` maps the gradient of the output to the
    /// gradients of `inputs`, in the same order.
    pub fn from_operation<const N: usize>(
        values: Vec<f32>,
        column_count: usize,
        inputs: [&Tensor; N],
        backward: impl Fn(&[f32]) -> [Vec<f32>; N] + Send + Sync + 'static,
    ) -> Self {
        let inputs = inputs.into_iter().cloned().collect();
        Self::from_parts(values, column_count, inputs, Some(Box::new(move |gradient| backward(gradient).into())))
    }

    fn from_parts(
        values: Vec<f32>,
        column_count: usize,
        inputs: Vec<Tensor>,
        backward: Option<Box<BackwardFunction>>,
    ) -> Self {
        assert!(values.len().is_multiple_of(column_count), "a tensor must have whole rows");
        let id = NEXT_TENSOR_ID.fetch_add(1, Ordering::Relaxed);
        Self(Arc::new(Node { id, values, column_count, inputs, backward }))
    }

    pub fn values(&self) -> &[f32] {
        &self.0.values
    }

    pub fn column_count(&self) -> usize {
        self.0.column_count
    }

    pub fn row_count(&self) -> usize {
        self.values().len() / self.column_count()
    }

    pub fn as_matrix(&self) -> MatRef<'_, f32> {
        view_matrix(self.values(), self.column_count())
    }

    /// Computes the gradient of the sum of this tensor's values with respect to every leaf that it depends on.
    ///
    /// The order of accumulation depends only on the graph, so the result is deterministic.
    pub fn backpropagate(&self) -> Gradients {
        let mut nodes = Vec::new();
        self.sort_topologically(&mut HashSet::new(), &mut nodes);

        let mut gradients = Gradients(HashMap::new());
        gradients.accumulate(self, vec![1.0; self.values().len()]);
        for tensor in nodes.into_iter().rev() {
            let Some(backward) = &tensor.0.backward else { continue };
            let output_gradient = gradients.take(tensor).expect("every consumer of a node is processed before it");
            for (input, gradient) in tensor.0.inputs.iter().zip(backward(&output_gradient)) {
                gradients.accumulate(input, gradient);
            }
        }
        gradients
    }

    /// Appends the unvisited part of this tensor's graph to `nodes`, each node after its inputs.
    fn sort_topologically<'a>(&'a self, visited_ids: &mut HashSet<u64>, nodes: &mut Vec<&'a Tensor>) {
        if visited_ids.insert(self.0.id) {
            for input in &self.0.inputs {
                input.sort_topologically(visited_ids, nodes);
            }
            nodes.push(self);
        }
    }
}

impl std::ops::Add for &Tensor {
    type Output = Tensor;

    /// Elementwise sum of two tensors of the same shape.
    fn add(self, other: Self) -> Tensor {
        let sums = self.values().iter().zip(other.values()).map(|(left, right)| left + right).collect();
        Tensor::from_operation(sums, self.column_count(), [self, other], |gradient| {
            [gradient.to_vec(), gradient.to_vec()]
        })
    }
}
