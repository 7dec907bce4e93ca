// malloc and free for kernels. No work-item ever waits for another: every loop ends by itself, or
// goes round again only because another work-item got something done.

// Returns `bytes` bytes aligned to 16, or null if `bytes` is 0 or the heap has no room.
USM_FN USM_GLOBAL void* usm_malloc(usm_heap from, usm_u64 bytes) {
    if (bytes == 0) return 0;
    usm_view heap = usm_view_of(from);
    usm_u64 units = (bytes - 1) / USM_UNIT + 1;
    usm_block block = 0;
    if (!heap.pages) {
        block = usm_bump_malloc(heap, units);
    } else if (units <= heap.part_size) {
        block = usm_small_malloc(heap, (usm_u32)units);
    } else {
        usm_u64 pages = ((units - 1) >> usm_highest(heap.part_size)) + 1;
        if (pages <= heap.pages) block = usm_run_malloc(heap, (usm_u32)pages);
    }
    usm_words failures = heap.words + USM_FAILURES_AT;
    if (!block && usm_atomic_add(failures, 1u) == ~0u) usm_atomic_add(failures + 1, 1u);
    return block;
}

// Gives back a block of this heap. Does nothing with null, or in bump mode.
USM_FN void usm_free(usm_heap from, USM_GLOBAL void* pointer) {
    usm_view heap = usm_view_of(from);
    if (!heap.pages || !pointer) return;
    usm_block block = (usm_block)pointer;
    size_t units = (size_t)(block - usm_block_at(heap, 0, 0)) / USM_UNIT;
    usm_u32 page = (usm_u32)(units >> usm_highest(heap.part_size));
    usm_u32 unit = (usm_u32)units & (heap.part_size - 1);
    usm_u32 tag = usm_tag(usm_peek(usm_state(heap, page)));
    if (tag == USM_RUN) {
        usm_run_free(heap, page);
    } else {
        usm_small_free(heap, block, page, unit, tag);
    }
}
