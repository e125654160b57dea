//! Launches every kernel on the mock driver, and compiles the recorded sources with NVRTC.

use std::collections::BTreeSet;

use lowbit_formats::InputTransform;
use rayon::prelude::*;

use super::*;
use crate::GpuRooflineBenchmark;
use crate::driver::nvrtc;
use crate::encoder::binary::SignBuffer;

/// The number of `#[cube]` entry points in the crate. Checking it catches a kernel that no test launches.
const KERNEL_COUNT: usize = 42;

fn create_norm(gpu: &Gpu, column_count: usize) -> RmsNorm<Gpu> {
    RmsNorm { weight: create_buffer(gpu, 1, column_count), epsilon: 1e-6 }
}

/// Covers every format in each matmul kernel, and every block shape in one format.
fn launch_linear_kernels(gpu: &Gpu) {
    const COLUMN_COUNT: usize = 128;
    let norm = &create_norm(gpu, COLUMN_COUNT);
    let scales = create_buffer(gpu, 1, 16);
    let run_linear = |formats: &[Format], row_count, prefill_row_count, decode_row_count: usize, epilogue| {
        let token_count = prefill_row_count + decode_row_count;
        let matrix = create_matrix(gpu, formats, row_count, COLUMN_COUNT);
        let layer = Linear { norm: Some(norm), epilogue, prefill_row_count, ..Linear::new(&matrix) };
        let mut output = create_buffer(gpu, token_count, row_count);
        gpu.apply_linear(&layer, &create_buffer(gpu, token_count, COLUMN_COUNT), &mut output);
    };

    for format in Format::all() {
        run_linear(&[format], 16, usize::from(gpu.has_tensor_cores()), 1, Epilogue::Store);
        gpu.embed_tokens(&create_matrix(gpu, &[format], 16, COLUMN_COUNT), &[0], 1.0, &mut Buffer::default());
    }
    for decode_row_count in [1, 8, 16] {
        run_linear(&[Format::Nvfp4], 8192, 0, decode_row_count, Epilogue::Add { channel_scales: None });
    }
    for prefill_row_count in [32, 64, 128, 256, 4096] {
        run_linear(&[Format::Nvfp4], 8192, prefill_row_count, 0, Epilogue::Add { channel_scales: None });
    }
    run_linear(&[Format::Nf3; 2], 4096, 4096, 1, Epilogue::Gate(Activation::Silu));
    run_linear(&[Format::Nvfp4, Format::Nf3], 16, 0, 1, Epilogue::Gate(Activation::SquaredRelu));
    run_linear(&[Format::Nvfp4; 2], 16, 0, 1, Epilogue::ClampedSwiglu(ClampedSwiglu { alpha: 1.702, limit: 7.0 }));
    run_linear(&[Format::Nvfp4], 16, 0, 1, Epilogue::Activation(Activation::Gelu));
    run_linear(&[Format::Nvfp4], 16, 0, 1, Epilogue::Add { channel_scales: Some(&scales) });

    let transform = InputTransform::from_hadamard(&[1; COLUMN_COUNT], 32);
    let matrix = gpu.add_input_transform(create_matrix(gpu, &[Format::Nvfp4], 16, COLUMN_COUNT), &transform).unwrap();
    let mut embeddings = Buffer::default();
    gpu.embed_tokens(&matrix, &[0], 1.0, &mut embeddings);
    gpu.apply_linear(&Linear::new(&matrix), &embeddings, &mut Buffer::default());
}

fn launch_elementwise_kernels(gpu: &Gpu) {
    let input = &create_buffer(gpu, 1, 128);
    let output = &mut create_buffer(gpu, 1, 128);
    gpu.add_rms_norm(&create_norm(gpu, 128), input, 1.0, output);
    gpu.apply_rms_norm(&create_norm(gpu, 32), 32, input, output);

    let factor = Some(Columns::new(input, 0..4).repeat_each(32));
    gpu.apply_product(&Product { factor, ..Product::new(Columns::new(input, 0..128)) }, output);
    for function in
        [UnaryFunction::Scale(2.0), UnaryFunction::SoftCap(2.0), UnaryFunction::SignedSqrt { min_magnitude: 1.0 }]
    {
        gpu.apply_unary(function, output);
    }
    for axis in [SumAxis::WithinGroups, SumAxis::AcrossGroups] {
        gpu.sum_products(&ProductSum { left: input, right: input, group_size: 32, axis, scale: 1.0 }, output);
    }
}

fn launch_recurrent_kernels(gpu: &Gpu) {
    let shape = ScanShape { key_head_count: 1, key_head_dim: 128, value_head_count: 2, value_head_dim: 128 };
    let convolution = ConvolutionShape { channel_count: shape.compute_qkv_size(), width: 4, dilation: 1 };
    let layout = RecurrentLayout { layer_count: 1, convolution, scan: Some(shape) };
    let state = &mut gpu.allocate_recurrent_state(layout).unwrap();
    let segments = vec![RecurrentSegment { token_count: 1, state }];
    let sequence = RecurrentSequence { initial_state: None, cached_token_count: 0, is_prefill: false, segments };
    let step = &mut RecurrentStep { layout, sequences: vec![sequence] };
    let qkv = &create_buffer(gpu, 1, convolution.channel_count);

    let weights = &create_buffer(gpu, convolution.width, convolution.channel_count);
    let layer =
        Convolution { layer_index: 0, first_column: 0, weights, bias: None, activation: Some(Activation::Silu) };
    gpu.apply_convolution(&layer, qkv, step, &mut Buffer::default());

    let head_vector = &create_buffer(gpu, 1, shape.value_head_count);
    let inputs =
        ScanInputs { qkv, query_column: 0, key_column: 128, value_column: 256, gates: qkv, time_step_column: 0 };
    let mamba_rule = ScanRule::Mamba2 { skip_weights: head_vector, time_step_limit: [0.0, 1.0] };
    for rule in [ScanRule::GatedDelta { beta_column: 0 }, mamba_rule] {
        let head_order = ValueHeadOrder::Grouped;
        let layer = Scan { layer_index: 0, rule, head_order, decay_rates: head_vector, time_step_bias: head_vector };
        gpu.apply_scan(&layer, &inputs, step, &mut Buffer::default());
    }
}

fn launch_attention(gpu: &Gpu, layer: &Attention<Gpu>) {
    let index_top_k = layer.indexer.as_ref().map(|indexer| indexer.top_k);
    let group = AttentionGroup { layout: KvCacheLayout::Gqa(layer.cache), head_count: layer.head_count, index_top_k };
    let mut pages = allocate_pages(gpu, group.layout);
    let mut metadata = Default::default();
    let mut step = Step::begin(gpu, group, vec![create_decode_sequence(&mut pages)], &mut metadata);
    let qkv = &create_buffer(gpu, 1, layer.compute_columns().column_count);
    gpu.apply_attention(layer, qkv, &mut step, &mut Buffer::default());
}

fn launch_gqa_kernels(gpu: &Gpu) {
    let cache = GqaCacheShape::new(1, 1, 128);
    let norm = &create_norm(gpu, 128);
    let all_heads_norm = &create_norm(gpu, 4 * 128);
    let rope_table = &create_buffer(gpu, 1, 64);
    let sinks = &create_buffer(gpu, 1, 4);
    let create_layer = |cache| Attention { rope_table: Some(rope_table), ..Attention::new(cache, 0, 4) };
    let indexer =
        BlockIndexer { head_count: 2, top_k: 8, query_norm: norm, key_norm: norm, block_rope_table: Some(rope_table) };
    let indexed_cache = GqaCacheShape { indexer: Some(BlockIndexerShape { head_dim: 128, block_size: 4 }), ..cache };

    let layers = [
        Attention::new(cache, 0, 4),
        Attention { query_norm: Some(norm), key_norm: Some(norm), value_norm: Some(norm), ..create_layer(cache) },
        Attention { query_norm: Some(all_heads_norm), qk_norm_scope: QkNormScope::AllHeads, ..create_layer(cache) },
        Attention { query_scaling: Some(QueryScaling { beta: 0.1, interval: 8 }), ..create_layer(cache) },
        Attention { sinks: Some(sinks), kv_source: KvSource::Shared, ..create_layer(cache) },
        Attention { indexer: Some(indexer), ..create_layer(indexed_cache) },
        Attention { output_gate: Some(OutputGate::Interleaved), ..create_layer(GqaCacheShape::new(1, 1, 256)) },
        create_layer(GqaCacheShape::new(1, 1, 512)),
    ];
    layers.iter().for_each(|layer| launch_attention(gpu, layer));
}

fn launch_mla_kernels(gpu: &Gpu) {
    let cache = MlaCacheShape {
        layer_count: 1,
        kv_lora_rank: 128,
        qk_rope_head_dim: 64,
        indexer_count: 1,
        index_head_dim: 128,
    };
    let norm = &create_norm(gpu, 128);
    let layer = LatentAttention {
        cache,
        layer_index: 0,
        q_lora_rank: 0,
        latent_norm: norm,
        key_projection: &create_matrix(gpu, &[Format::Int8; 2], 128, 64),
        value_projection: &create_matrix(gpu, &[Format::Int8; 2], 64, 128),
        prefill_row_count: 0,
        indexer: Some(Indexer { cache_index: 0, head_count: 1, top_k: 300, key_norm: norm, key_bias: &norm.weight }),
        rope_table: &create_buffer(gpu, 1, 64),
        rope_style: RopeStyle::Interleaved,
        scale: 1.0,
    };

    let inputs = LatentInputs { compressed: &create_buffer(gpu, 1, 321), queries: &create_buffer(gpu, 1, 384) };
    let group = AttentionGroup { layout: KvCacheLayout::Mla(cache), head_count: 2, index_top_k: Some(300) };
    let mut pages = allocate_pages(gpu, group.layout);
    let mut metadata = Default::default();
    let mut step = Step::begin(gpu, group, vec![create_decode_sequence(&mut pages)], &mut metadata);
    gpu.apply_latent_attention(&layer, &inputs, &mut step, &mut Default::default(), &mut Buffer::default());
}

struct SingleExpertStore(Arc<Expert<Gpu>>);

impl ExpertStore<Gpu> for SingleExpertStore {
    fn fetch_experts(&self, _: &[usize]) -> Result<Vec<Arc<Expert<Gpu>>>> {
        Ok(vec![self.0.clone()])
    }
}

fn launch_moe_kernels(gpu: &Gpu) {
    let expert = Expert {
        gate_up: create_matrix(gpu, &[Format::Nf3; 2], 16, 16),
        down: create_matrix(gpu, &[Format::Nf3], 16, 16),
    };
    let routing = Routing { is_sigmoid: true, group_count: 2, ..Routing::new(1) };
    let norm = create_norm(gpu, 16);
    let layer = Experts {
        router: Router {
            input: None,
            norm: Some(&norm),
            matrix: &create_matrix(gpu, &[Format::F32], 4, 16),
            selection_bias: Some(&create_buffer(gpu, 1, 4)),
            expert_scales: None,
            routing: &routing,
        },
        input: None,
        norm: Some(&norm),
        store: &SingleExpertStore(Arc::new(expert)),
        stacked_experts: None,
        activation: MlpActivation::Gated(Activation::Silu),
        prefill_row_count: 0,
        output_scale: 1.0,
    };
    gpu.apply_moe(&layer, &mut create_buffer(gpu, 1, 16)).unwrap();

    let weights = create_weights(Format::Nvfp4, 16, 16);
    let projection = Projection::new(&weights);
    let projections = ExpertProjections { gate: Some(projection), up: projection, down: projection };
    let stacked_experts = gpu.load_stacked_experts(&[projections; 4]).unwrap();
    let softmax_routing = Routing { is_sigmoid: false, normalizes_weights: false, ..routing };
    let router = Router { routing: &softmax_routing, ..layer.router };
    let stacked_layer = Experts { router, stacked_experts: stacked_experts.as_ref(), ..layer };
    gpu.apply_moe(&stacked_layer, &mut create_buffer(gpu, 1, 16)).unwrap();
}

fn launch_encoder_kernels(gpu: &Gpu) {
    let output = &mut Buffer::default();
    let run_attention = |head_dim: usize, bias, output: &mut Buffer| {
        let qkv = create_buffer(gpu, 4, 3 * head_dim);
        let sequences = SequenceBatch::Varlen { lengths: &[4], bias: Some(bias) };
        gpu.apply_bidirectional_attention(&BidirectionalAttention::from_qkv(&qkv, 1, head_dim, sequences), output);
    };
    let relative_table = &create_buffer(gpu, 1, 7);
    let pairwise_table = &create_buffer(gpu, 4, 4);
    run_attention(5, AttentionBias::Relative(relative_table), output);
    run_attention(32, AttentionBias::Pairwise { table: pairwise_table, region_ids: &[0; 4] }, output);

    let input_signs = &mut SignBuffer::default();
    let hidden_signs = &mut SignBuffer::default();
    let matrix = gpu.load_sign_matrix(&[0; 32], &[0.0; 32]).unwrap();
    gpu.binarize_rows(Some(&LayerNorm::new(gpu, &[0.0; 32], &[0.0; 32], 1.0)), output, input_signs);
    gpu.apply_binary_linear_to_signs(&matrix, input_signs, hidden_signs);
    gpu.apply_binary_linear(&matrix, hidden_signs, Epilogue::Add { channel_scales: None }, output);
}

fn launch_vision_kernels(gpu: &Gpu) {
    let output = &mut Buffer::default();
    let feature_map = &create_buffer(gpu, 4, 64);
    let extent = Extent { height: 2, width: 2 };

    let matrix = &create_matrix(gpu, &[Format::F32; 2], 64, 576);
    let layers = [MlpLayer { matrix, epilogue: Epilogue::Gate(Activation::GeluTanh) }];
    for deformation in [None, Some(&create_buffer(gpu, 4, 27))] {
        let input = LayerInput::Patches { feature_map, extent, window: ConvWindow::with_same_padding(3), deformation };
        gpu.apply_fused_mlp(input, &layers, output);
    }

    let learned_angles = RopeAngles::Learned { positions: feature_map, frequencies: feature_map };
    for rope in [Some(RopeAngles::Table(feature_map)), Some(learned_angles)] {
        let layer = QkRopeNorm { head_count: 1, projection_count: 1, rope, norm_weights: Some(feature_map) };
        gpu.apply_qk_rope_norm(&layer, output);
    }

    let norm = LayerNorm::new(gpu, &[0.0; 64], &[0.0; 64], 1.0);
    gpu.apply_group_norm(&norm, 32, Some(Activation::Silu), feature_map, output);
    gpu.resize_bilinear(&[FeatureMapView { buffer: feature_map, extent }], extent, output);
    for head_dim in [64, 512] {
        let qkv = create_buffer(gpu, 4, 3 * head_dim);
        let layer = BidirectionalAttention::from_qkv(&qkv, 1, head_dim, SequenceBatch::new_single(4));
        gpu.apply_bidirectional_attention(&layer, output);
    }
}

fn assert_kernels_compile(compute_capability: u32, tensor_core_isa: GpuIsa, max_shared_memory_bytes: u32) {
    let driver = MockDriver { compute_capability, ..MockDriver::default() };
    for isa in [tensor_core_isa, GpuIsa::Portable] {
        let gpu = &create_gpu(driver.clone(), isa);
        launch_linear_kernels(gpu);
        launch_elementwise_kernels(gpu);
        launch_recurrent_kernels(gpu);
        launch_gqa_kernels(gpu);
        launch_mla_kernels(gpu);
        launch_moe_kernels(gpu);
        launch_encoder_kernels(gpu);
        launch_vision_kernels(gpu);
        gpu.select_top_k_logits(&create_buffer(gpu, 1, 16), 1).unwrap();
        GpuRooflineBenchmark::new(gpu).unwrap().measure_peak_throughput().unwrap();
        gpu.check_error().unwrap();
    }

    let sources = BTreeSet::from_iter(lock(&driver.sources).drain(..));
    assert_eq!(BTreeSet::from_iter(sources.iter().map(|source| &source.name)).len(), KERNEL_COUNT);
    sources.par_iter().for_each(|source| {
        assert!(source.shared_memory_bytes <= max_shared_memory_bytes, "{:?}", source.name);
        source.compile_cubin(compute_capability).unwrap();
    });
}

#[test]
#[ignore = "needs NVRTC on the library path"]
fn every_kernel_compiles_for_ampere_and_hopper() {
    assert!(nvrtc::is_available());
    // Consumer GPUs have the least shared memory per block of the Ampere generation.
    assert_kernels_compile(80, GpuIsa::Mma, 99 << 10);
    assert_kernels_compile(90, GpuIsa::Wgmma, 227 << 10);
}
