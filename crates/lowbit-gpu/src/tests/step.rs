//! Tests that a decode step uploads its metadata once per KV cache group, and keeps the addresses of its buffers.

use std::mem::take;

use super::*;

const HEAD_COUNT: usize = 2;
const HEAD_DIM: usize = 64;
const HIDDEN_SIZE: usize = HEAD_COUNT * HEAD_DIM;
const LAYERS_PER_GROUP: usize = 3;
/// One KV cache group for each element. Their layers alternate, as in Gemma 3.
const SLIDING_WINDOWS: [Option<usize>; 2] = [Some(PAGE_TOKENS), None];
const CACHE: GqaCacheShape = GqaCacheShape::new(LAYERS_PER_GROUP, 1, HEAD_DIM);
const GROUP: AttentionGroup =
    AttentionGroup { layout: KvCacheLayout::Gqa(CACHE), head_count: HEAD_COUNT, index_top_k: None };

/// The state of one KV cache group that persists across steps.
struct GroupState {
    pages: Vec<Arc<<Gpu as Device>::Page>>,
    metadata: <Gpu as Device>::StepMetadata,
}

/// An attention-only decoder with one sequence, whose layers share their weights.
pub struct TestDecoder<'a> {
    gpu: &'a Gpu,
    embedding: Matrix,
    qkv_projection: Matrix,
    output_projection: Matrix,
    groups: [GroupState; SLIDING_WINDOWS.len()],
    residual: Buffer,
    qkv: Buffer,
    attention_output: Buffer,
}

impl<'a> TestDecoder<'a> {
    pub fn new(gpu: &'a Gpu) -> Self {
        let create_group = |_| GroupState { pages: allocate_pages(gpu, GROUP.layout), metadata: Default::default() };
        Self {
            gpu,
            embedding: create_matrix(gpu, &[Format::Int8], 1024, HIDDEN_SIZE),
            qkv_projection: create_matrix(gpu, &[Format::Int8], HIDDEN_SIZE + 2 * HEAD_DIM, HIDDEN_SIZE),
            output_projection: create_matrix(gpu, &[Format::Int8], HIDDEN_SIZE, HIDDEN_SIZE),
            groups: SLIDING_WINDOWS.map(create_group),
            residual: Buffer::default(),
            qkv: Buffer::default(),
            attention_output: Buffer::default(),
        }
    }

    /// Decodes the token at `position`, whose ID equals its position.
    pub fn run_step(&mut self, position: usize) -> Result<()> {
        let gpu = self.gpu;
        let mut steps = self.groups.each_mut().map(|GroupState { pages, metadata }| {
            let sequence = Sequence {
                pages,
                cached_token_count: position,
                new_token_count: 1,
                output_count: 1,
                is_prefill: false,
            };
            Step::begin(gpu, GROUP, vec![sequence], metadata)
        });
        gpu.embed_tokens(&self.embedding, &[position as u32], 1.0, &mut self.residual);

        let output_projection =
            Linear { epilogue: Epilogue::Add { channel_scales: None }, ..Linear::new(&self.output_projection) };
        for layer_index in 0..LAYERS_PER_GROUP {
            for (step, sliding_window) in steps.iter_mut().zip(SLIDING_WINDOWS) {
                let layer = Attention { sliding_window, ..Attention::new(CACHE, layer_index, HEAD_COUNT) };
                // The counts are unchanged, so this must not upload the metadata again.
                step.set_output_counts(gpu, &[1]);
                gpu.apply_linear(&Linear::new(&self.qkv_projection), &self.residual, &mut self.qkv);
                gpu.apply_attention(&layer, &self.qkv, step, &mut self.attention_output);
                gpu.apply_linear(&output_projection, &self.attention_output, &mut self.residual);
            }
        }
        gpu.download(&self.residual, 0..1, &mut Vec::new())
    }
}

#[test]
fn steady_decode_step_uploads_once_per_group_and_allocates_nothing() {
    for isa in [GpuIsa::Portable, GpuIsa::Mma] {
        let driver = MockDriver { compute_capability: 80, ..MockDriver::default() };
        let gpu = create_gpu(driver.clone(), isa);
        let mut decoder = TestDecoder::new(&gpu);
        let mut record_step = |position: usize| {
            decoder.run_step(position).unwrap();
            take(&mut *lock(&driver.calls))
        };

        // The first step allocates the buffers. The later ones cross the page boundary at position 320.
        let first_step = record_step(316);
        let expected = DriverCalls {
            allocation_count: 0,
            // The token IDs, and the metadata of each group.
            upload_count: 1 + SLIDING_WINDOWS.len(),
            launch_buffer_ids: record_step(317).launch_buffer_ids,
        };
        assert!(first_step.allocation_count > 0 && !expected.launch_buffer_ids.is_empty());
        for position in 318..324 {
            assert_eq!(record_step(position), expected, "{isa}, position {position}");
        }
    }
}

#[test]
fn retain_rows_keeps_the_buffer_address() {
    let gpu = create_gpu(MockDriver::default(), GpuIsa::Portable);
    let mut buffer = create_buffer(&gpu, 4, HIDDEN_SIZE);
    let get_buffer_id = |buffer: &Buffer| *buffer.get_memory(&gpu).get_handle::<usize>();
    let original_id = get_buffer_id(&buffer);

    gpu.retain_rows(&[1, 3], &mut buffer);
    gpu.check_error().unwrap();
    assert_eq!(buffer.row_count, 2);
    assert_eq!(get_buffer_id(&buffer), original_id);
}
