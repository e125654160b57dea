//! Inline PTX for the instructions that CubeCL lacks, or provides only through the CUDA toolkit's headers.
//!
//! These compile only for CUDA. On other APIs [`wait_for_grid_dependency`] is a no-op, and no kernel uses the rest. An
//! instruction without `nomem` is a compiler barrier for both CubeCL and NVRTC: no load or store moves across it.
//!
//! In an MMA `accumulators += a · b`, lane `4 g + t` of a warp holds these fragments. A word holds two 16-bit values.
//!
//! | Operand | Shape | Fragment |
//! |---|---|---|
//! | `a` | 16 by 16 | rows `g` and `g + 8` of columns `2 t..`, then of columns `2 t + 8..` |
//! | `b` | 16 by 8 | rows `2 t..` and `2 t + 8..` of column `g` |
//! | `accumulators` | 16 by 8 | columns `2 t` and `2 t + 1` of row `g`, then of row `g + 8` |
//!
//! Indices into shared memory count 16-byte vectors ([`U32x4`]). Indices into global memory count elements.

use cubecl::intrinsic;
use cubecl::ir::ContextExt;
use cubecl::ir::dialect::vector::CompositeConstructOp;
use cubecl::prelude::*;
use cubecl_cpp::cuda::ptx::generic_to_shared;

use crate::math::{F32x4, U32x2, U32x4};

pub const WARP_SIZE: usize = 32;

/// Whether kernels use programmatic dependent launch (PDL), which lets a kernel start while its predecessor is still
/// running. Every kernel's compilation context holds one.
pub struct PdlEnabled(pub bool);

/// Rewrites each instruction of `source` that has the comment `tied`, so that its last input (its only f32 input) and
/// its output become one read-write (`+f`) operand. CubeCL cannot express such an operand.
pub fn tie_operands(source: &str) -> String {
    let rewrite_line = |line: &str| {
        let (instruction, comment) = line.split_once("/* tied ")?;
        let operands = comment.split_once("*/").and_then(|(_, operands)| operands.split_once(r#""f"("#));
        let (other_operands, last_operand) = operands.expect("a tied instruction has an f32 input");
        let input = last_operand.split(['.', ')']).next()?;
        let other_operands = other_operands.trim_end_matches([',', ' ']).replace("=f", "+f");
        Some(format!("result = {input}; {instruction}{other_operands});\n"))
    };
    source.split_inclusive('\n').map(|line| rewrite_line(line).unwrap_or_else(|| line.into())).collect()
}

/// Makes a single-register operand. Without this, a mutable variable would be passed to the instruction by address.
#[cube]
fn read_operand<T: Scalar>(value: T) -> T {
    intrinsic!(|scope| value.read_value(scope).into())
}

/// Makes a multi-register operand from `array[offset..]`.
#[cube]
fn gather_registers<T: Scalar, N: Size>(array: &Array<T>, offset: usize) -> Vector<T, N> {
    let mut values = Sequence::<T>::new();
    #[unroll]
    for index in 0..N::value() {
        values.push(array[offset + index]);
    }

    // Inserting the elements one at a time would copy the whole vector for each.
    intrinsic!(|scope| {
        let values = Vec::from_iter(values.into_iter().map(|value| value.read_value(scope)));
        let vector = Vector::<T, N>::__expand_as_type(scope);
        scope.register_with_result(&CompositeConstructOp::new(scope.ctx_mut(), vector, values)).into()
    })
}

/// Writes a multi-register result to `array[offset..]`.
#[cube]
fn scatter_registers<T: Scalar, N: Size>(vector: Vector<T, N>, array: &mut Array<T>, offset: usize) {
    #[unroll]
    for index in 0..N::value() {
        array[offset + index] = vector.extract(index);
    }
}

/// Returns the byte address of `shared[index]` in the shared state space.
#[cube]
fn get_shared_address(shared: &Shared<[U32x4]>, index: usize) -> u32 {
    generic_to_shared::<U32x4>(shared.as_ptr()) + 16 * index as u32
}

#[cube]
fn is_pdl_enabled() -> comptime_type!(bool) {
    intrinsic!(|scope| scope.ctx().aux_ty::<PdlEnabled>().0)
}

/// Allows the next kernel to start, then waits for the previous kernel to complete. Every thread of every kernel must
/// call this. Before the call, a thread may only read memory that no kernel writes, such as weights.
#[cube]
pub fn wait_for_grid_dependency() {
    let is_enabled = is_pdl_enabled().comptime();
    if is_enabled {
        gpu_asm!("griddepcontrol.launch_dependents; griddepcontrol.wait;");
    }
}

/// Performs `global[index] += value` as a reduction, which does not wait for the memory access.
#[cube]
pub fn atomic_add(global: &mut [f32], index: usize, value: f32) {
    let value = read_operand::<f32>(value);
    gpu_asm!("red.global.add.f32 [{}], {};", mem_inout(_) &mut global[index], in(_) value, options(explicit_mem));
}

/// `prmt`: each of the four low nibbles of `selector`, which must be below 8, selects a byte of `low` or `high`.
#[cube]
pub fn permute_bytes(low: u32, high: u32, selector: u32) -> u32 {
    let low = read_operand::<u32>(low);
    let high = read_operand::<u32>(high);
    let selector = read_operand::<u32>(selector);
    let output: u32;
    gpu_asm!("prmt.b32 {}, {}, {}, {};", out(_) output, in(_) low, in(_) high, in(_) selector, options(pure, nomem));
    output
}

#[cube]
pub fn exp2_approx(value: f32) -> f32 {
    let output: f32;
    gpu_asm!("ex2.approx.ftz.f32 {}, {};", out(_) output, in(_) read_operand::<f32>(value), options(pure, nomem));
    output
}

#[cube]
pub fn pack_bf16x2(low: f32, high: f32) -> u32 {
    let low = read_operand::<f32>(low);
    let high = read_operand::<f32>(high);
    let output: u32;
    gpu_asm!("cvt.rn.bf16x2.f32 {}, {}, {};", out(_) output, in(_) high, in(_) low, options(pure, nomem));
    output
}

#[cube]
pub fn pack_f16x2(low: f32, high: f32) -> u32 {
    let low = read_operand::<f32>(low);
    let high = read_operand::<f32>(high);
    let output: u32;
    gpu_asm!("cvt.rn.f16x2.f32 {}, {}, {};", out(_) output, in(_) high, in(_) low, options(pure, nomem));
    output
}

/// Multiplies two packed BF16 pairs elementwise. Subnormal values are not flushed to zero.
#[cube]
pub fn multiply_bf16x2(a: u32, b: u32) -> u32 {
    let a = read_operand::<u32>(a);
    let b = read_operand::<u32>(b);
    let negative_zeros = 0x8000_8000u32.runtime();
    let output: u32;
    gpu_asm!(
        "fma.rn.bf16x2 {}, {}, {}, {};",
        out(_) output, in(_) a, in(_) b, in(_) negative_zeros, options(pure, nomem),
    );
    output
}

/// `mma.m16n8k16` in BF16: adds `a[a_offset..] · b[b_offset..]` to `accumulators[offset..offset + 4]`.
#[cube]
pub fn mma_bf16(
    accumulators: &mut Array<f32>,
    offset: usize,
    a: &Array<u32>,
    a_offset: usize,
    b: &Array<u32>,
    b_offset: usize,
) {
    let a_fragment = gather_registers::<u32, Const<4>>(a, a_offset);
    let b_fragment = gather_registers::<u32, Const<2>>(b, b_offset);
    mma_m16n8k16(accumulators, offset, a_fragment, b_fragment, "bf16");
}

/// [`mma_bf16`] with F16 operands.
#[cube]
pub fn mma_f16(
    accumulators: &mut Array<f32>,
    offset: usize,
    a: &Array<u32>,
    a_offset: usize,
    b: &Array<u32>,
    b_offset: usize,
) {
    let a_fragment = gather_registers::<u32, Const<4>>(a, a_offset);
    let b_fragment = gather_registers::<u32, Const<2>>(b, b_offset);
    mma_m16n8k16(accumulators, offset, a_fragment, b_fragment, "f16");
}

#[cube]
fn mma_m16n8k16(accumulators: &mut Array<f32>, offset: usize, a: U32x4, b: U32x2, #[comptime] dtype: &str) {
    let c = gather_registers::<f32, Const<4>>(&*accumulators, offset);
    let d: F32x4;
    gpu_asm!(
        "mma.sync.aligned.m16n8k16.row.col.f32.{dtype}.{dtype}.f32 {}, {}, {}, {};",
        out(_) d, in(_) a, in(_) b, in(_) c, options(pure, nomem),
    );
    scatter_registers::<f32, Const<4>>(d, accumulators, offset);
}

/// `ldmatrix.x4`: loads four 8-by-8 matrices of 16-bit values. Each lane supplies the index of one of the 32 rows, and
/// lane `4 g + t` receives word `t` of row `g` of each matrix.
#[cube]
pub fn load_matrices(shared: &Shared<[U32x4]>, row_index: usize) -> Array<u32> {
    ldmatrix_x4(get_shared_address(shared, row_index), "")
}

/// [`load_matrices`], with each matrix transposed.
#[cube]
pub fn load_matrices_transposed(shared: &Shared<[U32x4]>, row_index: usize) -> Array<u32> {
    ldmatrix_x4(get_shared_address(shared, row_index), ".trans")
}

#[cube]
fn ldmatrix_x4(row_address: u32, #[comptime] modifier: &str) -> Array<u32> {
    let words: U32x4;
    gpu_asm!("ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {}, [{}];", out(_) words, in(_) row_address);
    let mut fragments = Array::<u32>::new(4usize);
    scatter_registers::<u32, Const<4>>(words, &mut fragments, 0usize);
    fragments
}

/// Starts an asynchronous 16-byte copy from global to shared memory. If `is_valid` is false, it writes zeros instead.
#[cube]
pub fn cp_async(
    shared: &mut Shared<[U32x4]>,
    shared_index: usize,
    global: &[u32],
    global_index: usize,
    is_valid: bool,
) {
    let destination = get_shared_address(&*shared, shared_index);
    let source_bytes = select(is_valid, 16u32, 0u32);
    gpu_asm!(
        "cp.async.cg.shared.global [{}], [{}], 16, {};",
        in(_) destination, in(_) &global[global_index], in(_) source_bytes,
    );
}

/// Commits the calling thread's uncommitted [`cp_async`] copies as one group.
#[cube]
pub fn cp_async_commit_group() {
    gpu_asm!("cp.async.commit_group;");
}

/// Waits until at most `pending_count` of the calling thread's most recent copy groups are incomplete.
#[cube]
pub fn cp_async_wait_group(#[comptime] pending_count: usize) {
    gpu_asm!("cp.async.wait_group {pending_count};");
}

/// Initializes `shared[mbarrier_index]` as an mbarrier for [`cp_async_bulk`]. The block must synchronize before using
/// it.
#[cube]
pub fn init_mbarrier(shared: &mut Shared<[U32x4]>, mbarrier_index: usize) {
    let mbarrier = get_shared_address(&*shared, mbarrier_index);
    gpu_asm!("mbarrier.init.shared::cta.b64 [{}], 1; fence.proxy.async.shared::cta;", in(_) mbarrier);
}

/// Arrives on an mbarrier. Its current phase completes once `vector_count` 16-byte vectors have been copied.
#[cube]
pub fn arrive_and_expect_tx(shared: &mut Shared<[U32x4]>, mbarrier_index: usize, vector_count: usize) {
    let mbarrier = get_shared_address(&*shared, mbarrier_index);
    let byte_count = 16 * vector_count;
    gpu_asm!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {};", in(_) mbarrier, in(_) byte_count);
}

/// Starts a bulk copy of `vector_count` 16-byte vectors on Hopper's Tensor Memory Accelerator. One thread issues it.
#[cube]
pub fn cp_async_bulk(
    shared: &mut Shared<[U32x4]>,
    shared_index: usize,
    global: &[u32],
    global_index: usize,
    vector_count: usize,
    mbarrier_index: usize,
) {
    let destination = get_shared_address(&*shared, shared_index);
    let byte_count = 16 * vector_count;
    let mbarrier = get_shared_address(&*shared, mbarrier_index);
    gpu_asm!(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [{}], [{}], {}, [{}];",
        in(_) destination, in(_) &global[global_index], in(_) byte_count, in(_) mbarrier,
    );
}

/// Waits for the mbarrier to complete `phase`. Phases are numbered from zero.
#[cube]
pub fn wait_mbarrier(shared: &Shared<[U32x4]>, mbarrier_index: usize, phase: usize) {
    let mbarrier = get_shared_address(shared, mbarrier_index);
    let parity = phase % 2;
    gpu_asm!(
        "{{ .reg .pred done; WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [{}], {}; @!done bra WAIT; }}",
        in(_) mbarrier, in(_) parity,
    );
}

/// Orders earlier register writes before the [`wgmma_bf16`] instructions that read those registers.
#[cube]
pub fn wgmma_fence() {
    gpu_asm!("wgmma.fence.sync.aligned;");
}

/// Commits the uncommitted [`wgmma_bf16`] instructions as one group, and waits for the previous group.
#[cube]
pub fn wgmma_commit_and_wait_previous() {
    gpu_asm!("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;");
}

/// Waits for every committed group, whose results are the first `accumulator_count` of `accumulators`.
#[cube]
pub fn wgmma_wait_all(accumulators: &mut Array<f32>, #[comptime] accumulator_count: usize) {
    gpu_asm!("wgmma.wait_group.sync.aligned 0;");

    // An empty instruction redefines each accumulator, so that the compiler cannot move a read above the wait.
    #[unroll]
    for index in 0..accumulator_count {
        let input = accumulators[index];
        let output: f32;
        gpu_asm!("/* tied {} {} */", out(_) output, in(_) input, options(nomem));
        accumulators[index] = output;
    }
}

/// Starts an asynchronous warpgroup MMA: for each of four warps, one [`mma_bf16`] per eight of `token_count` tokens.
///
/// `b` must be aligned to 1,024 bytes, and has a row of eight vectors per token, with the 128-byte swizzle: vector `v`
/// is stored at `v ^ token % 8`. The instruction reads two vectors of each row, starting at vector `b_offset`.
#[cube]
pub fn wgmma_bf16(
    accumulators: &mut Array<f32>,
    offset: usize,
    a: &Array<u32>,
    a_offset: usize,
    b: &Shared<[U32x4]>,
    b_offset: usize,
    #[comptime] token_count: usize,
) {
    let size!(N) = comptime!(token_count / 2);
    let c = gather_registers::<f32, N>(&*accumulators, offset);
    let a_fragment = gather_registers::<u32, Const<4>>(a, a_offset);

    // The matrix descriptor holds the start address in vectors, a stride of 1,024 bytes between groups of eight rows,
    // and the 128-byte swizzle mode.
    let descriptor_low = (get_shared_address(b, 0usize) >> 4 & 0x3FFF) + b_offset as u32 + 0x1_0000;
    let b_descriptor = u64::cast_from(descriptor_low) | comptime!(1024u64 >> 4 << 32 | 1 << 62);

    let d: Vector<f32, N>;
    gpu_asm!(
        "wgmma.mma_async.sync.aligned.m64n{token_count}k16.f32.bf16.bf16 {}, {}, {}, 1, 1, 1, 0; /* tied {} */",
        out(_) d, in(_) a_fragment, in(_) b_descriptor, in(_) c, options(nomem),
    );
    scatter_registers::<f32, N>(d, accumulators, offset);
}
