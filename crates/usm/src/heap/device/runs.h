// Blocks larger than a page: runs of pages, as near the top of the heap as they fit.

#define USM_RUN_STATE ((usm_u32)USM_RUN << USM_TAG_SHIFT)

// Sets or clears pages `first..end` in the bitmap of free pages.
USM_FN void usm_mark_run(usm_view heap, usm_u32 first, usm_u32 end, bool is_free) {
    usm_device_fence();
    for (usm_u32 page = first; page < end; page = (page | 31) + 1) {
        usm_words word = usm_index(heap, USM_FREE, page);
        usm_u32 bits = usm_bits(page % 32, end - page);
        if (is_free) {
            usm_set_bits(word, bits);
        } else {
            usm_clear_bits(word, bits);
        }
    }
    usm_device_fence();
}

USM_FN void usm_release_run(usm_view heap, usm_u32 first, usm_u32 end) {
#pragma unroll 1
    for (usm_u32 page = first; page < end; page++) {
        usm_atomic_add(usm_state(heap, page), 0 - USM_RUN_STATE);
    }
    usm_mark_run(heap, first, end, true);
    // A page may have been claimed again before it was marked.
    for (usm_u32 page = first; page < end; page++) {
        usm_announce(heap, page, USM_FREE, usm_offer(heap, usm_peek(usm_state(heap, page))));
    }
}

// The end of the highest `length` pages below `end` that the index calls free, or 0.
USM_FN usm_u32 usm_find_run(usm_view heap, usm_u32 end, usm_u32 length) {
    // Pages `low..end` are free.
    for (usm_u32 low = end; end >= length;) {
        if (end - low >= length) return end;
        usm_u32 span = (low - 1) % 32 + 1;
        usm_u32 below = usm_peek(usm_index(heap, USM_FREE, low - 1)) << (32 - span);
        if (below >> 31) {
            low -= usm_leading_zeros(~below);
        } else {
            end = low -= usm_min(usm_leading_zeros(below), span);
        }
    }
    return 0;
}

USM_FN usm_block usm_run_malloc(usm_view heap, usm_u32 length) {
    usm_u32 seed = usm_group_number() * 1031 + usm_local_id(0) + 37 * usm_local_id(1);
    // Rivals all find the same run. In the first pass each loser leaps over a random number of
    // runs, from a range that grows. Later passes leave nothing out, and follow only a loss,
    // since the winner may have had to give its pages back too.
    usm_u32 leap = 1;
    for (usm_u32 pass = 0; pass < 4; pass++) {
        bool lost = false;
        usm_device_fence();
        for (usm_u32 end = heap.pages; (end = usm_find_run(heap, end, length)) != 0;) {
            usm_u32 first = end - length, page = first;
            while (page < end && usm_tag(usm_claim(heap, page, USM_RUN_STATE)) == USM_FREE) {
                page++;
            }
            if (page == end) {
                usm_atomic_swap(usm_run_length(heap, first), length);
                usm_mark_run(heap, first, end, false);
                return usm_block_at(heap, first, 0);
            }
            if (page > first) usm_release_run(heap, first, page);
            lost = true;
            end = page;
            if (pass == 0) {
                leap = usm_min(leap * 4, end / length / 2 + 1);
                seed = seed * 0x2c1b3c6du + (seed >> 15) + 1;
                end -= usm_spread(seed, leap) * length;
            }
        }
        if (!lost) break;
    }
    return 0;
}

USM_FN void usm_run_free(usm_view heap, usm_u32 first) {
    usm_u32 length = usm_peek(usm_run_length(heap, first));
    // Every use of the block ends before its next owner can have it.
    usm_device_fence();
    usm_release_run(heap, first, first + length);
}
