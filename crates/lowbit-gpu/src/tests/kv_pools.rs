//! Tests that a growing KV pool compacts the other pools.

use super::*;

const CACHE: GqaCacheShape = GqaCacheShape::new(1, 1, 64);
const LAYOUT: KvCacheLayout = KvCacheLayout::Gqa(CACHE);
const OTHER_LAYOUT: KvCacheLayout = KvCacheLayout::Gqa(GqaCacheShape { layer_count: 2, ..CACHE });

/// Returns pages at the end of a pool whose other pages are free.
fn fragment_pool(gpu: &Gpu) -> Vec<Arc<<Gpu as Device>::Page>> {
    let _temporary_pages = Vec::from_iter((0..200).map(|_| gpu.allocate_kv_page(LAYOUT, None).unwrap()));
    allocate_pages(gpu, LAYOUT)
}

#[test]
fn growing_pool_releases_the_free_capacity_of_other_pools() {
    let gpu = create_gpu(MockDriver::default(), GpuIsa::Portable);
    let pages = fragment_pool(&gpu);
    let _other_pages = allocate_pages(&gpu, OTHER_LAYOUT);

    assert!(pages.iter().map(|page| page.index()).eq(0..pages.len()));
    assert_eq!(gpu.allocate_kv_page(LAYOUT, None).unwrap().index(), pages.len());
    let workspace = lock(&gpu.workspace);
    let cache = workspace.pools.get_layer_cache(&gpu, LAYOUT, 0);
    assert!(cache.memory.word_count <= 2 * pages.len() * cache.entry_layout.words_per_page());
}

#[test]
fn compaction_during_a_step_uploads_its_metadata_again_once() {
    let driver = MockDriver::default();
    let gpu = create_gpu(driver.clone(), GpuIsa::Portable);
    let mut pages = fragment_pool(&gpu);
    let group = AttentionGroup { layout: LAYOUT, head_count: 1, index_top_k: None };
    let mut metadata = Default::default();
    let mut step = Step::begin(&gpu, group, vec![create_decode_sequence(&mut pages)], &mut metadata);
    let layer = Attention::new(CACHE, 0, 1);
    let qkv = create_buffer(&gpu, 1, 3 * CACHE.head_dim);
    gpu.allocate_kv_page(OTHER_LAYOUT, None).unwrap();

    let initial_upload_count = lock(&driver.calls).upload_count;
    for _ in 0..2 {
        gpu.apply_attention(&layer, &qkv, &mut step, &mut Buffer::default());
        assert_eq!(lock(&driver.calls).upload_count, initial_upload_count + 1);
    }
}
