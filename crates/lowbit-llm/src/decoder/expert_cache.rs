//! An LRU cache of routed experts. An expert is read from its file on first use, and evicted at the capacity limit.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{panic, thread};

use lowbit_compute::{AllocationKind, Device, Expert, ExpertStore};
use lowbit_formats::{Error, Result};
use rayon::prelude::*;

use super::matrix_loader::{ExpertSource, MatrixLoader};

/// The routed experts of all layers.
pub struct ExpertCache<D: Device> {
    sources: Vec<ExpertSource>,
    quantizes_activations: bool,
    allocation_kind: AllocationKind,
    /// The thread pool that loads experts. It has as many threads as the pool that loaded the model.
    loader_pool: rayon::ThreadPool,
    state: Mutex<CacheState<D>>,
}

struct CacheState<D: Device> {
    /// One element for each source. It is `None` while the expert is not in memory.
    slots: Vec<Option<ResidentExpert<D>>>,
    /// A logical clock that advances with each fetch.
    clock: u64,
    /// The maximum bytes of resident experts. One expert is always allowed.
    capacity_bytes: usize,
    stats: ExpertCacheStats,
}

struct ResidentExpert<D: Device> {
    expert: Arc<Expert<D>>,
    last_used: u64,
}

/// Statistics of the cache of routed experts. They exclude experts that a GPU stacks at load time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExpertCacheStats {
    /// The bytes of the experts that are currently in memory.
    pub resident_bytes: usize,
    /// The total bytes read from files.
    pub loaded_bytes: usize,
    /// The total bytes of the executed experts. An expert counts once for each forward pass that selects it.
    pub used_bytes: usize,
}

impl<D: Device> ExpertCache<D> {
    pub fn new(
        sources: Vec<ExpertSource>,
        quantizes_activations: bool,
        allocation_kind: AllocationKind,
    ) -> Result<Self> {
        let thread_count = if sources.is_empty() { 1 } else { rayon::current_num_threads() };
        let loader_pool = rayon::ThreadPoolBuilder::new()
            .num_threads(thread_count)
            .build()
            .map_err(|error| Error::Runtime(format!("cannot start {thread_count} expert loader threads: {error}")))?;
        let state = CacheState {
            slots: sources.iter().map(|_| None).collect(),
            clock: 0,
            capacity_bytes: usize::MAX,
            stats: ExpertCacheStats::default(),
        };
        Ok(Self { sources, quantizes_activations, allocation_kind, loader_pool, state: Mutex::new(state) })
    }

    pub fn get_stats(&self) -> ExpertCacheStats {
        self.lock_state().stats
    }

    /// Limits the bytes of resident experts, and evicts any excess. It has no effect unless experts are evictable.
    pub fn set_capacity(&self, capacity_bytes: usize) {
        if self.allocation_kind == AllocationKind::Evictable {
            let mut state = self.lock_state();
            state.capacity_bytes = capacity_bytes;
            self.evict_to_fit(&mut state, 0, u64::MAX);
        }
    }

    /// Returns the store for the layer whose experts start at `first_expert_index`.
    pub fn get_layer_store<'a>(&'a self, device: &'a D, first_expert_index: usize) -> impl ExpertStore<D> {
        LayerExpertStore { cache: self, device, first_expert_index }
    }

    fn lock_state(&self) -> MutexGuard<'_, CacheState<D>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Loads the experts at `indices` in parallel.
    fn load_experts(&self, device: &D, indices: &[usize]) -> Result<Vec<Expert<D>>> {
        let Self { quantizes_activations, allocation_kind, .. } = *self;
        let loader = MatrixLoader { device, quantizes_activations, allocation_kind };
        let load_all = || indices.par_iter().map(|&index| loader.load_expert(&self.sources[index])).collect();
        if rayon::current_thread_index().is_none() {
            return self.loader_pool.install(load_all);
        }
        // A rayon worker that waits for another pool steals tasks from its own pool. One of them could be a step that
        // blocks on the current step, which would deadlock. A plain thread therefore waits for the pool instead.
        let result = thread::scope(|scope| scope.spawn(|| self.loader_pool.install(load_all)).join());
        result.unwrap_or_else(|payload| panic::resume_unwind(payload))
    }

    /// Evicts the least recently used experts until `required_bytes` more fit. Only experts that were last used before
    /// the clock value `used_before` are candidates.
    fn evict_to_fit(&self, state: &mut CacheState<D>, required_bytes: usize, used_before: u64) {
        while state.stats.resident_bytes + required_bytes > state.capacity_bytes {
            let slots = state.slots.iter().enumerate();
            let oldest = slots.filter_map(|(index, slot)| Some((slot.as_ref()?.last_used, index))).min();
            let Some((_, index)) = oldest.filter(|&(last_used, _)| last_used < used_before) else { return };
            state.slots[index] = None;
            state.stats.resident_bytes -= self.sources[index].compute_byte_count();
        }
    }
}

struct LayerExpertStore<'a, D: Device> {
    cache: &'a ExpertCache<D>,
    device: &'a D,
    first_expert_index: usize,
}

impl<D: Device> ExpertStore<D> for LayerExpertStore<'_, D> {
    fn fetch_experts(&self, expert_ids: &[usize]) -> Result<Vec<Arc<Expert<D>>>> {
        let cache = self.cache;
        let state = &mut *cache.lock_state();
        state.clock += 1;

        // Select the longest prefix of `expert_ids` that fits in the cache, and at least one expert.
        let mut selected_indices = Vec::new();
        let mut selected_bytes = 0;
        let mut missing_indices = Vec::new();
        let mut missing_bytes = 0;
        for index in expert_ids.iter().map(|id| self.first_expert_index + id) {
            let byte_count = cache.sources[index].compute_byte_count();
            if !selected_indices.is_empty() && selected_bytes + byte_count > state.capacity_bytes {
                break;
            }
            match &mut state.slots[index] {
                Some(resident) => resident.last_used = state.clock,
                None => {
                    missing_indices.push(index);
                    missing_bytes += byte_count;
                }
            }
            selected_indices.push(index);
            selected_bytes += byte_count;
        }

        if !missing_indices.is_empty() {
            cache.evict_to_fit(state, missing_bytes, state.clock);
            let experts = cache.load_experts(self.device, &missing_indices)?;
            for (index, expert) in missing_indices.into_iter().zip(experts) {
                state.slots[index] = Some(ResidentExpert { expert: Arc::new(expert), last_used: state.clock });
            }
            state.stats.resident_bytes += missing_bytes;
            state.stats.loaded_bytes += missing_bytes;
        }
        state.stats.used_bytes += selected_bytes;

        let get_expert =
            |index: usize| state.slots[index].as_ref().expect("selected experts are resident").expert.clone();
        Ok(selected_indices.into_iter().map(get_expert).collect())
    }
}
