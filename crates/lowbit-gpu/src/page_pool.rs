//! Pools of equally sized pages, which hold the KV cache and recurrent states. Not every GPU API lets a kernel follow
//! pointers, so a page is an index into one allocation per layer.
//!
//! Each layout has its own pool, but a memory budget limits only the total of their live pages. Before a pool grows, the
//! other pools are therefore compacted, which may change the indices of their live pages.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use lowbit_compute::{KvCacheLayout, RecurrentLayout};
use lowbit_formats::Result;

use crate::attention::kv_layout::{KvEntryLayout, LayerCache};
use crate::copy::copy_words;
use crate::driver::DeviceMemory;
use crate::{Gpu, lock, recurrent};

/// The contents of a pool's pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageLayout {
    Kv(KvCacheLayout),
    Recurrent(RecurrentLayout),
}

impl PageLayout {
    /// Returns the size of each layer's part of a page.
    fn list_layer_word_counts(self, gpu: &Gpu) -> Vec<usize> {
        match self {
            Self::Kv(layout) => KvEntryLayout::list_layer_layouts(layout, gpu.is_precise)
                .iter()
                .map(KvEntryLayout::words_per_page)
                .collect(),
            Self::Recurrent(layout) => recurrent::list_layer_word_counts(layout),
        }
    }

    pub fn get_page_bytes(self, gpu: &Gpu) -> usize {
        size_of::<u32>() * self.list_layer_word_counts(gpu).iter().sum::<usize>()
    }

    /// A pool grows by a quarter of its size, and by at least a few pages.
    fn compute_grown_capacity(self, page_count: usize) -> usize {
        let min_growth = match self {
            Self::Kv(_) => 8,
            // A state takes tens of megabytes.
            Self::Recurrent(_) => 2,
        };
        page_count + (page_count / 4).max(min_growth)
    }
}

/// The part of every page that belongs to one layer or indexer.
struct PoolLayer {
    words_per_page: usize,
    memory: DeviceMemory,
}

/// A page of the KV cache, or a recurrent state. Dropping it returns it to its pool.
pub struct Page {
    /// Compaction changes this while it holds the locks of both `allocator` and the GPU's workspace.
    index: Arc<AtomicUsize>,
    allocator: Arc<Mutex<IndexAllocator>>,
}

impl Page {
    /// Returns the page's index in its pool, which is valid until [`PagePool::relocation_count`] changes.
    pub(crate) fn index(&self) -> usize {
        self.index.load(Relaxed)
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        let mut allocator = lock(&self.allocator);
        allocator.live_pages.remove(&self.index());
        allocator.free_indices.insert(self.index());
    }
}

/// The live and free page indices of a pool.
#[derive(Default)]
struct IndexAllocator {
    /// Maps the index of each live page to the field of its [`Page`] that stores that index.
    live_pages: BTreeMap<usize, Arc<AtomicUsize>>,
    free_indices: BTreeSet<usize>,
}

/// The pages of one [`PageLayout`].
pub struct PagePool {
    layout: PageLayout,
    layers: Vec<PoolLayer>,
    /// The capacity, including free pages.
    page_count: usize,
    /// The number of times that compaction has moved a page.
    pub relocation_count: u64,
    allocator: Arc<Mutex<IndexAllocator>>,
}

impl PagePool {
    fn new(gpu: &Gpu, layout: PageLayout) -> Result<Self> {
        let create_layer = |words_per_page| Ok(PoolLayer { words_per_page, memory: gpu.allocate_memory(0)? });
        let layers = layout.list_layer_word_counts(gpu).into_iter().map(create_layer).collect::<Result<_>>()?;
        Ok(Self { layout, layers, page_count: 0, relocation_count: 0, allocator: Arc::default() })
    }

    fn is_full(&self) -> bool {
        lock(&self.allocator).free_indices.is_empty()
    }

    /// Allocates the free page with the lowest index. The pool must not be full.
    fn allocate_page(&self) -> Page {
        let mut allocator = lock(&self.allocator);
        let index = allocator.free_indices.pop_first().expect("the pool has a free page");
        let page = Page { index: Arc::new(index.into()), allocator: self.allocator.clone() };
        allocator.live_pages.insert(index, page.index.clone());
        page
    }

    fn copy_page(&self, gpu: &Gpu, source_index: usize, destination_index: usize) -> Result<()> {
        for PoolLayer { words_per_page, memory } in &self.layers {
            let source_range = source_index * words_per_page..(source_index + 1) * words_per_page;
            copy_words(gpu, memory, source_range, memory, destination_index * words_per_page)?;
        }
        Ok(())
    }

    fn grow_capacity(&mut self, gpu: &Gpu) -> Result<()> {
        let new_page_count = self.layout.compute_grown_capacity(self.page_count);
        self.reallocate_layers(gpu, new_page_count)?;
        lock(&self.allocator).free_indices.extend(self.page_count..new_page_count);
        self.page_count = new_page_count;
        Ok(())
    }

    /// Compacts the live pages and releases free capacity. One growth increment stays free, so that pools that grow
    /// together do not reallocate each other for every page.
    fn shrink_capacity(&mut self, gpu: &Gpu) -> Result<()> {
        let mut allocator = lock(&self.allocator);
        let new_page_count = self.layout.compute_grown_capacity(allocator.live_pages.len());
        if new_page_count >= self.page_count {
            return Ok(());
        }

        while let Some((&old_index, _)) = allocator.live_pages.range(new_page_count..).next() {
            let new_index = *allocator.free_indices.first().expect("the new capacity exceeds the live page count");
            self.copy_page(gpu, old_index, new_index)?;

            let page_index = allocator.live_pages.remove(&old_index).expect("the page is live");
            page_index.store(new_index, Relaxed);
            allocator.live_pages.insert(new_index, page_index);
            allocator.free_indices.remove(&new_index);
            allocator.free_indices.insert(old_index);
            self.relocation_count += 1;
        }
        allocator.free_indices.retain(|&index| index < new_page_count);
        drop(allocator);

        // The capacity is lowered first, so that every layer still covers it if an allocation fails.
        self.page_count = new_page_count;
        self.reallocate_layers(gpu, new_page_count)
    }

    /// Copies the pool's pages to allocations of `new_page_count` pages, one layer at a time to limit peak memory.
    fn reallocate_layers(&mut self, gpu: &Gpu, new_page_count: usize) -> Result<()> {
        for PoolLayer { words_per_page, memory } in &mut self.layers {
            let new_memory = gpu.allocate_memory(new_page_count * *words_per_page)?;
            copy_words(gpu, memory, 0..self.page_count * *words_per_page, &new_memory, 0)?;
            *memory = new_memory;
        }
        Ok(())
    }

    pub fn get_layer_memory(&self, layer_index: usize) -> &DeviceMemory {
        &self.layers[layer_index].memory
    }

    pub fn contains_page(&self, page: &Page) -> bool {
        Arc::ptr_eq(&self.allocator, &page.allocator)
    }
}

/// One pool for each [`PageLayout`] in use.
#[derive(Default)]
pub struct PagePools(Vec<PagePool>);

impl PagePools {
    /// Allocates a page. It is a copy of `source`, or has unspecified contents if that is `None`.
    pub fn allocate_page(&mut self, gpu: &Gpu, layout: PageLayout, source: Option<&Page>) -> Result<Page> {
        let pool_index = self.0.iter().position(|pool| pool.layout == layout).unwrap_or(self.0.len());
        if pool_index == self.0.len() {
            self.0.push(PagePool::new(gpu, layout)?);
        }
        if self.0[pool_index].is_full() {
            for other_pool in self.0.iter_mut().filter(|pool| pool.layout != layout) {
                other_pool.shrink_capacity(gpu)?;
            }
            self.0[pool_index].grow_capacity(gpu)?;
        }

        let pool = &self.0[pool_index];
        let page = pool.allocate_page();
        if let Some(source) = source {
            pool.copy_page(gpu, source.index(), page.index())?;
        }
        Ok(page)
    }

    pub fn get_pool(&self, layout: PageLayout) -> &PagePool {
        let pool = self.0.iter().find(|pool| pool.layout == layout);
        pool.expect("pages of this layout are allocated before its layers run")
    }

    /// Returns the KV cache of an element of [`KvEntryLayout::list_layer_layouts`].
    pub fn get_layer_cache(&self, gpu: &Gpu, layout: KvCacheLayout, layer_index: usize) -> LayerCache<'_> {
        let entry_layout = KvEntryLayout::list_layer_layouts(layout, gpu.is_precise)[layer_index];
        LayerCache { entry_layout, memory: self.get_pool(PageLayout::Kv(layout)).get_layer_memory(layer_index) }
    }
}
