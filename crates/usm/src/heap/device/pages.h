// Pages, and the index that finds them.
//
// A page's state is one word, and is the truth: a tag above a count. The tag is free, a size class
// or part of a run. The count is of slots reserved. Reserving adds before it looks, so a count
// may for a moment be too high, under any tag, until its adder takes the excess back.
//
// The index has a bitmap of free pages and, for each class, one of pages with room. Whoever changes
// what a page offers brings the index up to date, so it is exact once all calls have returned.
//
// A word of a bitmap covers 32 neighbouring pages. Words are dealt out in rows across the shards,
// and each shard's column is stored together. So groups rarely meet, and small blocks still gather
// at the bottom of the heap, which leaves the top to runs.

#define USM_FREE 0
#define USM_RUN 255
#define USM_NOTHING 255 // what a full page or a run offers
#define USM_TAG_SHIFT 24
#define USM_ROWS 16
#define USM_BITMAPS 50

USM_FN usm_u32 usm_tag(usm_u32 state) { return state >> USM_TAG_SHIFT; }
USM_FN usm_u32 usm_count(usm_u32 state) { return state % (1u << USM_TAG_SHIFT); }

// Classes count from 1: one for each size up to 8 units, and then four for each doubling.
USM_FN usm_u32 usm_class_of(usm_u32 units) {
    usm_u32 shift = usm_highest((units - 1) | 4) - 2;
    return 4 * shift + ((units - 1) >> shift) + 1;
}

USM_FN usm_u32 usm_class_units(usm_u32 tag) {
    return tag <= 4 ? tag : ((tag - 1) % 4 + 5) << ((tag - 1) / 4 - 1);
}

// The tables follow one another: the index, states, the lengths of runs, and slot bitmaps. The
// first three have room for full columns, so the number of shards places them all.
USM_FN usm_words usm_table(usm_view heap, usm_u32 words_per_row, usm_u32 word) {
    return heap.words + USM_TABLES_AT + (words_per_row * USM_ROWS * heap.shards + word);
}

USM_FN usm_words usm_column(usm_view heap, usm_u32 tag, usm_u32 shard) {
    return usm_table(heap, tag, shard * USM_ROWS);
}

USM_FN usm_words usm_state(usm_view heap, usm_u32 page) {
    return usm_table(heap, USM_BITMAPS, page);
}

USM_FN usm_words usm_run_length(usm_view heap, usm_u32 first) {
    return usm_table(heap, USM_BITMAPS + 32, first);
}

USM_FN usm_words usm_slots(usm_view heap, usm_u32 page) {
    return usm_table(heap, USM_BITMAPS + 64, page * (heap.part_size / 32));
}

// The word of `tag`'s bitmap that covers `page`.
USM_FN usm_words usm_index(usm_view heap, usm_u32 tag, usm_u32 page) {
    usm_u32 shard = page / 32 & (heap.shards - 1), row = page / 32 >> usm_highest(heap.shards);
    return usm_table(heap, tag, shard * USM_ROWS + row);
}

// The bitmap in which a page with this state belongs.
USM_FN usm_u32 usm_offer(usm_view heap, usm_u32 state) {
    usm_u32 tag = usm_tag(state);
    if (tag == USM_FREE || tag == USM_RUN) return tag;
    bool room = (usm_u64)(usm_count(state) + 1) * usm_class_units(tag) <= heap.part_size;
    return room ? tag : USM_NOTHING;
}

// Moves a page from one bitmap to another. Such moves can land in any order, so each looks at the
// state again afterwards: the last to write a bit sees every change whose own move came earlier.
USM_FN void usm_announce(usm_view heap, usm_u32 page, usm_u32 was, usm_u32 now) {
    while (was != now) {
        usm_u32 bit = 1u << page % 32;
        if (now != USM_NOTHING) {
            usm_device_fence();
            usm_set_bits(usm_index(heap, now, page), bit);
        }
        if (was != USM_NOTHING) {
            // Second, so that a page with room is never in neither.
            usm_device_fence();
            usm_clear_bits(usm_index(heap, was, page), bit);
        }
        usm_device_fence();
        was = now;
        now = usm_offer(heap, usm_peek(usm_state(heap, page)));
    }
}

// Adds `claim`, a tag and a count, to the page's state if it is free. Returns the state before.
USM_FN usm_u32 usm_claim(usm_view heap, usm_u32 page, usm_u32 claim) {
    for (usm_u32 expected = 0;;) {
        usm_u32 state = usm_atomic_cas(usm_state(heap, page), expected, expected + claim);
        if (state == expected || usm_tag(state) != USM_FREE) return state;
        expected = state;
    }
}

// Takes `count` off the page's count. Whoever empties a page of a class frees it.
USM_FN void usm_release(usm_view heap, usm_u32 page, usm_u32 count) {
    usm_u32 before = usm_atomic_add(usm_state(heap, page), 0 - count), after = before - count;
    usm_u32 was = usm_offer(heap, before), now = usm_offer(heap, after);
    if (usm_count(after) == 0 && now != USM_FREE && now != USM_NOTHING &&
        usm_atomic_cas(usm_state(heap, page), after, 0) == after) {
        was = now;
        now = USM_FREE;
    }
    usm_announce(heap, page, was, now);
}
