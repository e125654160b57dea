//! Grouped matmul: partitions several independent matmuls into the tasks of one parallel job.

use std::ops::Range;

use super::dispatch::TaskRunner;
use super::inputs::{KernelRows, PreparedInputs};
use super::kernel_selection::{MatmulKernel, Phase};
use super::lut;
pub use super::output::RowTarget;
use super::output::{OutputRegion, OutputWriter};
use super::panel::TransformedTile;
use super::task::{MAX_TASK_TILES, MatmulTask};
use crate::cpu::projection::PackedProjection;
use crate::cpu::simd::Simd;
use crate::cpu::{Cpu, Workspace};

/// Maximum number of activation rows in a task, so that its sums stay in L2.
const MAX_TASK_ROWS: usize = 512;
/// Target number of tasks per thread. It is large enough to balance the load between cores of different speeds.
const TASKS_PER_THREAD: usize = 12;
/// Load balancing does not split a task below this number of rows, because every split packs the same weights again.
const MIN_SPLIT_ROWS: usize = 48;

/// One projection, or a gate and an up projection, times a range of prepared activation rows of one phase.
pub(in crate::cpu) struct MatmulProblem<'a> {
    pub projections: &'a [PackedProjection],
    pub phase: Phase,
    pub rows: Range<usize>,
    /// Output row of the first result.
    pub output_row: usize,
    /// Output column of the first result.
    pub output_column: usize,
}

/// Per-thread scratch memory.
#[derive(Default)]
pub struct Scratch {
    runner: TaskRunner,
    /// The activation rows that this thread gathered last.
    gathered_inputs: PreparedInputs,
    gathered_key: Option<GatherKey>,
}

/// Identifies the contents of `Scratch::gathered_inputs`.
#[derive(PartialEq)]
struct GatherKey {
    job_id: u64,
    rows: Range<usize>,
}

impl Scratch {
    /// Returns the temporary storage that packing a weight panel requires.
    pub fn get_transform_buffer(&mut self) -> &mut TransformedTile {
        self.runner.gemm.get_transform_buffer()
    }
}

/// Matmuls that read the same prepared activations. The prefill problems come first.
pub(in crate::cpu) struct GroupedMatmul<'a> {
    pub cpu: &'a Cpu,
    pub problems: &'a [MatmulProblem<'a>],
}

impl GroupedMatmul<'_> {
    /// Returns the activation rows that must be prepared for each kernel.
    pub fn collect_kernel_rows(&self) -> KernelRows {
        let mut kernel_rows = KernelRows::default();
        for problem in self.problems {
            kernel_rows.include_rows(self.cpu, problem.projections, problem.phase, &problem.rows);
        }
        kernel_rows
    }

    /// Computes every problem into its own output region, times `output_scale`. The regions must not overlap.
    ///
    /// If `row_map` is given, row `i` of a problem is row `row_map[i]` of the prepared activations.
    #[allow(unsafe_code)]
    pub fn compute_into<S: Simd>(
        &self,
        simd: S,
        workspace: &mut Workspace,
        row_map: Option<&[usize]>,
        output: &OutputWriter,
        output_scale: f32,
    ) {
        let Workspace { pool, scratch, inputs, matmul_job_count, .. } = workspace;
        let inputs = &*inputs;
        for problems in self.problems.chunk_by(|a, b| a.phase == b.phase) {
            *matmul_job_count += 1;
            let job_id = *matmul_job_count;
            let tile_count = problems.iter().map(|problem| problem.projections[0].tile_count()).sum();
            let task_size = TaskSize::select(self.cpu, problems, tile_count, pool.thread_count());
            let partition = TaskPartition::new(problems, task_size, pool.thread_count());

            pool.run_tasks(scratch, partition.task_count(), |scratch, task_index| {
                let (problem, task) = partition.get_task(task_index);
                if task.rows.is_empty() {
                    return;
                }
                let Scratch { runner, gathered_inputs, gathered_key } = &mut scratch.linear;

                // A thread runs consecutive tasks of one problem, so it can usually reuse the rows it gathered last.
                let key = Some(GatherKey { job_id, rows: task.rows.clone() });
                if let Some(row_map) = row_map
                    && *gathered_key != key
                {
                    *gathered_key = key;
                    self.gather_rows(problem, &task.rows, row_map, inputs, gathered_inputs);
                }
                let inputs = if row_map.is_some() { &*gathered_inputs } else { inputs };

                let first_row = problem.output_row + task.rows.start - problem.rows.start;
                let region = create_contiguous_region(problem, &task, first_row, output_scale);
                output.prefetch_region(simd.to_base(), &region);
                runner.run_task(simd, self.cpu, problem.projections, problem.phase, &task, inputs);
                // SAFETY: the output regions of different tasks, and of different problems, do not overlap.
                unsafe { output.write_region(simd.to_base(), &mut runner.sums, &runner.up_sums, &region) };
            });
        }
    }

    /// Computes problems whose weights all have one shape, and scatter-adds result row `i` to `targets[i]`. Each task
    /// processes its columns for every problem in order, so the order of summation is deterministic.
    #[allow(unsafe_code)]
    pub fn scatter_add_into<S: Simd>(
        &self,
        simd: S,
        workspace: &mut Workspace,
        targets: &[RowTarget],
        output: &OutputWriter,
    ) {
        let Workspace { pool, scratch, inputs, .. } = workspace;
        let inputs = &*inputs;
        let projection = &self.problems[0].projections[0];
        let task_size = TaskSize::select(self.cpu, self.problems, projection.tile_count(), pool.thread_count());
        let block_count = projection.tile_count().div_ceil(task_size.tile_count);

        // Decode is memory-bound, so a task takes several column blocks and reads each matrix as one long stream.
        let has_prefill = self.problems.iter().any(|problem| problem.phase == Phase::Prefill);
        let task_count = if has_prefill { block_count } else { block_count.min(pool.thread_count()) };
        pool.run_tasks(scratch, task_count, |scratch, task_index| {
            let runner = &mut scratch.linear.runner;
            for problem in self.problems {
                for block in task_index * block_count / task_count..(task_index + 1) * block_count / task_count {
                    let task = MatmulTask::new(projection, block, task_size.tile_count, problem.rows.clone());
                    let columns = task.get_output_columns(projection, 0);
                    let region = create_scattered_region(&targets[problem.rows.clone()], columns);
                    runner.run_task(simd, self.cpu, problem.projections, problem.phase, &task, inputs);
                    // SAFETY: no other task writes these columns.
                    unsafe { output.write_region(simd.to_base(), &mut runner.sums, &runner.up_sums, &region) };
                }
            }
        });
    }

    /// Copies the activation rows `row_map[rows]` from `source` to `destination`, for each kernel that `problem` uses.
    fn gather_rows(
        &self,
        problem: &MatmulProblem,
        rows: &Range<usize>,
        row_map: &[usize],
        source: &PreparedInputs,
        destination: &mut PreparedInputs,
    ) {
        let mut previous_kernel = None;
        for projection in problem.projections {
            let kernel = MatmulKernel::select_for_projection(self.cpu, projection, problem.phase);
            if previous_kernel.replace(kernel) != Some(kernel) {
                destination.gather_rows(source, kernel, &row_map[rows.clone()], rows.clone());
            }
        }
    }
}

// The two region constructors are not generic, so each `write_region` variant is compiled once per base ISA.

fn create_contiguous_region(
    problem: &MatmulProblem,
    task: &MatmulTask,
    first_row: usize,
    scale: f32,
) -> OutputRegion<impl Fn(usize) -> RowTarget + use<>> {
    OutputRegion {
        row_count: task.rows.len(),
        get_target: move |index| RowTarget { row: first_row + index, scale },
        columns: task.get_output_columns(&problem.projections[0], problem.output_column),
    }
}

fn create_scattered_region(targets: &[RowTarget], columns: Range<usize>) -> OutputRegion<impl Fn(usize) -> RowTarget> {
    OutputRegion { row_count: targets.len(), get_target: move |index: usize| targets[index], columns }
}

#[derive(Clone, Copy)]
struct TaskSize {
    /// Number of weight tiles in a column block.
    tile_count: usize,
    max_row_count: usize,
}

impl TaskSize {
    fn select(cpu: &Cpu, problems: &[MatmulProblem], total_tile_count: usize, thread_count: usize) -> Self {
        let mut min_tile_count = cpu.prefetch.stream_count;
        let mut max_row_count = MAX_TASK_ROWS;
        for problem in problems {
            let kernel = MatmulKernel::select_for_projection(cpu, &problem.projections[0], problem.phase);
            // Decode GEMV is equally fast on fewer tiles, and smaller tasks balance the load better.
            if !matches!(kernel, MatmulKernel::Gemv(_)) || problem.phase == Phase::Prefill {
                min_tile_count = MAX_TASK_TILES;
            }
            if kernel == MatmulKernel::Lut && problem.rows.len() != 1 {
                max_row_count = lut::MAX_TASK_ROWS;
            }
        }
        let tile_count = (total_tile_count / (TASKS_PER_THREAD * thread_count)).clamp(min_tile_count, MAX_TASK_TILES);
        Self { tile_count, max_row_count }
    }
}

/// Splits the column blocks of several problems into tasks. The main blocks divide evenly among the threads, and are
/// split by rows as little as possible. The remaining tail blocks are split more finely, so that no thread is idle.
struct TaskPartition<'a> {
    problems: &'a [MatmulProblem<'a>],
    /// For each problem, the number of column blocks in the problems before it.
    first_block_indices: Vec<usize>,
    tiles_per_block: usize,
    main_block_count: usize,
    main_split_count: usize,
    tail_block_count: usize,
    tail_split_count: usize,
}

impl<'a> TaskPartition<'a> {
    fn new(problems: &'a [MatmulProblem<'a>], task_size: TaskSize, thread_count: usize) -> Self {
        let tiles_per_block = task_size.tile_count;
        let mut first_block_indices = Vec::with_capacity(problems.len());
        let mut block_count = 0;
        for problem in problems {
            first_block_indices.push(block_count);
            block_count += problem.projections[0].tile_count().div_ceil(tiles_per_block);
        }
        let row_count = problems.iter().map(|problem| problem.rows.len()).max().unwrap_or(0);
        let tail_block_count = block_count % thread_count;
        let main_block_count = block_count - tail_block_count;
        let main_split_count = row_count.div_ceil(task_size.max_row_count);
        let tail_split_count =
            (thread_count / tail_block_count.max(1)).min(row_count / MIN_SPLIT_ROWS).max(main_split_count);
        Self {
            problems,
            first_block_indices,
            tiles_per_block,
            main_block_count,
            main_split_count,
            tail_block_count,
            tail_split_count,
        }
    }

    fn task_count(&self) -> usize {
        self.main_block_count * self.main_split_count + self.tail_block_count * self.tail_split_count
    }

    fn get_task(&self, task_index: usize) -> (&'a MatmulProblem<'a>, MatmulTask) {
        match task_index.checked_sub(self.main_block_count * self.main_split_count) {
            None => {
                let block_index = task_index % self.main_block_count;
                self.create_task(block_index, task_index / self.main_block_count, self.main_split_count)
            }
            Some(tail_index) => {
                let block_index = self.main_block_count + tail_index / self.tail_split_count;
                self.create_task(block_index, tail_index % self.tail_split_count, self.tail_split_count)
            }
        }
    }

    /// Returns row split `split_index` of `split_count` of a column block. `block_index` counts across all problems.
    fn create_task(
        &self,
        block_index: usize,
        split_index: usize,
        split_count: usize,
    ) -> (&'a MatmulProblem<'a>, MatmulTask) {
        let problem_index = self.first_block_indices.partition_point(|&first_index| first_index <= block_index) - 1;
        let block_index = block_index - self.first_block_indices[problem_index];
        let problem = &self.problems[problem_index];
        let get_split_start = |split: usize| problem.rows.start + split * problem.rows.len() / split_count;
        let rows = get_split_start(split_index)..get_split_start(split_index + 1);
        (problem, MatmulTask::new(&problem.projections[0], block_index, self.tiles_per_block, rows))
    }
}
