//! The hidden states around one sublayer, and their division among the sublayer's components.
//!
//! A component is a dense MLP, a shared expert or a routed expert. Any other sublayer is its own only component.

use std::borrow::Cow;

use lowbit_compute::Device;
use lowbit_formats::Result;
use lowbit_llm::{HiddenStates, SublayerId, Tensor};

use crate::runner::ChunkRunner;

/// The calibration tokens' hidden states before and after a sublayer.
pub struct Activations<'a> {
    /// The sublayer's input in the quantized model.
    pub quantized_input: Cow<'a, HiddenStates>,
    /// The sublayer's input in the float model.
    pub float_input: Cow<'a, HiddenStates>,
    /// The residual stream that the quantized sublayer should produce.
    pub target_output: Cow<'a, [f32]>,
}

impl<'a> Activations<'a> {
    /// Uses `input` for both models, so that there is no accumulated quantization error.
    pub fn without_error(input: &'a HiddenStates, output: &'a [f32]) -> Self {
        Self { quantized_input: Cow::Borrowed(input), float_input: Cow::Borrowed(input), target_output: output.into() }
    }

    /// Returns the activations of one component of an MoE sublayer, whose float weights are in `float_tensors`.
    ///
    /// The target is the quantized input plus the float component's contribution. The error already in the residual
    /// stream is left uncorrected, because it cannot be attributed to any one expert.
    pub fn select_component<D: Device>(
        &'a self,
        runner: &ChunkRunner<D>,
        assignment: &TokenAssignment,
        float_tensors: &[Tensor],
    ) -> Result<Self> {
        let quantized_input = assignment.select_tokens(&self.quantized_input);
        let float_input = assignment.select_tokens(&self.float_input);
        let mut target_output = runner.run_sublayer(assignment.component, float_tensors, &float_input)?;
        for ((target, quantized), float) in
            target_output.iter_mut().zip(&quantized_input.residual).zip(&float_input.residual)
        {
            *target += quantized - float;
        }
        Ok(Self { quantized_input, float_input, target_output: target_output.into() })
    }
}

/// The calibration tokens that one component processes.
pub struct TokenAssignment {
    pub component: SublayerId,
    pub token_indices: Vec<usize>,
    /// The multiplier on the component's output for each token. It is 1 unless the component is a routed expert.
    pub routing_weights: Vec<f32>,
}

impl TokenAssignment {
    /// Returns the states of the tokens at `token_indices`, without copying if that is all of them.
    pub fn select_tokens<'a>(&self, hidden_states: &'a HiddenStates) -> Cow<'a, HiddenStates> {
        if self.token_indices.len() == hidden_states.count_tokens() {
            return Cow::Borrowed(hidden_states);
        }
        Cow::Owned(hidden_states.select_tokens(self.token_indices.iter().copied()))
    }
}

/// Assigns the tokens of `hidden_states` to each component of `sublayer`. A routed expert gets the tokens that the
/// router selects for it, and any other component gets all tokens.
pub fn assign_tokens<D: Device>(
    runner: &ChunkRunner<D>,
    sublayer: SublayerId,
    tensors: &[Tensor],
    hidden_states: &HiddenStates,
) -> Result<Vec<TokenAssignment>> {
    let config = runner.config;
    let is_routed_expert = |component| matches!(component, SublayerId::Expert(..));
    let mut assignments = Vec::from_iter(sublayer.list_components(config).into_iter().map(|component| {
        let token_count = if is_routed_expert(component) { 0 } else { hidden_states.count_tokens() };
        TokenAssignment {
            component,
            token_indices: (0..token_count).collect(),
            routing_weights: vec![1.0; token_count],
        }
    }));

    if let SublayerId::FeedForward(layer_index) = sublayer
        && let Some(expert_offset) = assignments.iter().position(|assignment| is_routed_expert(assignment.component))
    {
        let routes = config.route_tokens(runner.device, layer_index, tensors, hidden_states)?;
        for (token_index, selected_experts) in routes.into_iter().enumerate() {
            for (expert_index, routing_weight) in selected_experts {
                let assignment = &mut assignments[expert_offset + expert_index];
                assignment.token_indices.push(token_index);
                assignment.routing_weights.push(routing_weight);
            }
        }
    }
    Ok(assignments)
}
