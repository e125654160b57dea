//! The KV cache pages of one sequence in one cache group.

use std::sync::Arc;

use lowbit_compute::{Device, PAGE_TOKENS};
use lowbit_formats::Result;

use super::cache_group::CacheGroup;

/// Maps each page index of a sequence to a page. Clones share pages, and copy a shared page before writing to it.
pub struct PageTable<D: Device> {
    group: CacheGroup,
    /// Page `i` holds the tokens from `i * PAGE_TOKENS`. A freed page is replaced by `null_page`.
    pages: Vec<Arc<D::Page>>,
    /// The placeholder that all sequences of a sliding-window group share, as in vLLM. It keeps the indices of later
    /// pages valid. Attention kernels start at the page that contains the first key of the window, so none reads it.
    null_page: Option<Arc<D::Page>>,
}

impl<D: Device> PageTable<D> {
    /// Creates an empty table. Its clones share one null page.
    pub fn new(device: &D, group: CacheGroup) -> Result<Self> {
        let null_page = group.sliding_window.map(|_| device.allocate_kv_page(group.layout, None)).transpose()?;
        Ok(Self { group, pages: Vec::new(), null_page: null_page.map(Arc::new) })
    }

    pub fn group(&self) -> &CacheGroup {
        &self.group
    }

    pub fn pages_mut(&mut self) -> &mut [Arc<D::Page>] {
        &mut self.pages
    }

    /// Returns a table that shares the pages of the first `token_count` tokens.
    pub fn clone_prefix(&self, token_count: usize) -> Self {
        let pages = self.pages[..token_count.div_ceil(PAGE_TOKENS)].to_vec();
        Self { group: self.group, pages, null_page: self.null_page.clone() }
    }

    /// Iterates over the pages that have not been freed.
    pub fn iter_live_pages(&self) -> impl Iterator<Item = &Arc<D::Page>> {
        self.pages.iter().filter(|page| !self.is_null(page))
    }

    /// Returns the number of pages that [`Self::reserve_pages`] would allocate or copy.
    pub fn count_missing_pages(&self, cached_token_count: usize, token_count: usize) -> usize {
        let is_missing = |&index: &usize| self.pages.get(index).is_none_or(|page| Arc::strong_count(page) > 1);
        (cached_token_count / PAGE_TOKENS..token_count.div_ceil(PAGE_TOKENS)).filter(is_missing).count()
    }

    /// Returns the number of live pages that no other table shares and none of `snapshot_positions` retains.
    pub fn count_unshared_pages(&self, snapshot_positions: &[usize]) -> usize {
        let is_retained =
            |index| snapshot_positions.iter().any(|&position| self.group.get_retained_pages(position).contains(&index));
        // The null page is always shared, because the table itself holds another reference to it.
        self.pages
            .iter()
            .enumerate()
            .filter(|&(index, page)| Arc::strong_count(page) == 1 && !is_retained(index))
            .count()
    }

    /// Ensures that the positions from `cached_token_count` to `token_count` are in pages that no other table shares.
    pub fn reserve_pages(&mut self, device: &D, cached_token_count: usize, token_count: usize) -> Result<()> {
        let layout = self.group.layout;
        for index in cached_token_count / PAGE_TOKENS..token_count.div_ceil(PAGE_TOKENS) {
            match self.pages.get_mut(index) {
                None => self.pages.push(Arc::new(device.allocate_kv_page(layout, None)?)),
                Some(page) if Arc::strong_count(page) > 1 => {
                    *page = Arc::new(device.allocate_kv_page(layout, Some(page))?);
                }
                Some(_) => {}
            }
        }
        Ok(())
    }

    /// Frees the pages that neither the end of the sequence, at `token_count`, nor any of `snapshot_positions` retains.
    pub fn free_expired_pages(&mut self, token_count: usize, snapshot_positions: impl Iterator<Item = usize> + Clone) {
        let Some(null_page) = &self.null_page else { return };
        let expired_count = self.group.get_retained_pages(token_count).start;
        for (index, page) in self.pages[..expired_count].iter_mut().enumerate() {
            let is_retained = |position| self.group.get_retained_pages(position).contains(&index);
            if !Arc::ptr_eq(page, null_page) && !snapshot_positions.clone().any(is_retained) {
                *page = null_page.clone();
            }
        }
    }

    /// Returns the index of the last freed page among those needed to continue from `token_count`, if there is one.
    pub fn find_freed_required_page(&self, token_count: usize) -> Option<usize> {
        self.null_page.as_ref()?;
        self.group.get_required_pages(token_count).rfind(|&index| self.is_null(&self.pages[index]))
    }

    /// Prepares the table to be written again from position `token_count`.
    pub fn roll_back(&mut self, token_count: usize) {
        // Full attention keeps the later pages for reuse. A sliding-window group may have freed some of them.
        if self.null_page.is_some() {
            self.pages.truncate(token_count.div_ceil(PAGE_TOKENS));
        }
    }

    fn is_null(&self, page: &Arc<D::Page>) -> bool {
        self.null_page.as_ref().is_some_and(|null_page| Arc::ptr_eq(page, null_page))
    }
}
