// Bump mode. The heap is cut into equal regions, one for each shard, and each has a counter of the
// units given out. A counter above the region's size means that the region is closed.

#define USM_NO_ROOM 0xffffffffu
// The most units for each work-item that are added to a counter unseen. A region has at most 2^30,
// so a counter cannot wrap until 1.5 million work-items are between two instructions at once.
#define USM_BLIND_UNITS (1u << 11)
// The most units that a lane asks for through its wave.
#define USM_WAVE_UNITS (1u << 17)

USM_FN usm_words usm_counter(usm_view heap, usm_u32 region) {
    return heap.words + USM_TABLES_AT + region * USM_LINE;
}

// Takes `units` from a region for `callers` work-items. Returns where they begin, or USM_NO_ROOM.
USM_FN usm_u32 usm_bump_in(usm_view heap, usm_u32 region, usm_u32 units, usm_u32 callers) {
    usm_words counter = usm_counter(heap, region);
    usm_u32 size = heap.part_size;
    if (units <= usm_min(size, callers * USM_BLIND_UNITS)) {
        usm_u32 before = usm_atomic_add(counter, units);
        if (before <= size && units <= size - before) return before;
        // The add that went over closed the region, so all since have failed, and it can undo them
        // with its own. They only keep the counter from climbing.
        if (before <= size) {
            usm_atomic_swap(counter, before);
        } else {
            usm_lower_to(counter, size + 1);
        }
        return USM_NO_ROOM;
    }
    for (usm_u32 expected = 0; expected <= size && units <= size - expected;) {
        usm_u32 before = usm_atomic_cas(counter, expected, expected + units);
        if (before == expected) return before;
        expected = before;
    }
    return USM_NO_ROOM;
}

// A block larger than a region takes neighbouring regions that nobody has touched.
USM_FN usm_block usm_bump_across(usm_view heap, usm_u64 units) {
    usm_u32 size = heap.part_size, first = 0;
    usm_u64 missing = units;
    for (usm_u32 region = 0; region < heap.shards; region++) {
        if ((usm_u64)(heap.shards - region) * size < missing) break;
        // All but the last are closed until the block is certain, so that they can be given back.
        bool last = missing <= size;
        usm_u32 counter = last ? (usm_u32)missing : size + 1;
        bool won = usm_atomic_cas(usm_counter(heap, region), 0, counter) == 0;
        if (won && last) return usm_block_at(heap, first, 0);
        if (won) {
            missing -= size;
            continue;
        }
        while (first < region) usm_atomic_swap(usm_counter(heap, first++), 0);
        first++;
        missing = units;
    }
    return 0;
}

// Takes `units` for this work-item alone, from any region.
USM_FN usm_block usm_bump_alone(usm_view heap, usm_u64 units) {
    usm_u32 size = heap.part_size, region = usm_home(heap);
    if (units > size) return usm_bump_across(heap, units);
    for (usm_u32 left = heap.shards; left; left--) {
        if (usm_peek(usm_counter(heap, region)) <= size - units) {
            usm_u32 unit = usm_bump_in(heap, region, (usm_u32)units, 1);
            if (unit != USM_NO_ROOM) return usm_block_at(heap, region, unit);
        }
        region = (region + 1) & (heap.shards - 1);
    }
    return 0;
}

// Takes `units` from the home region, with one atomic for the wave.
USM_FN usm_block usm_bump_together(usm_view heap, usm_u32 units, usm_lanes wave) {
    if (!usm_all_share(wave, heap)) return 0;
    usm_u32 sum = usm_running_sum(wave, units), leader = usm_last_lane(wave);
    usm_u32 region = usm_home(heap), unit = 0;
    if (usm_lane() == leader) unit = usm_bump_in(heap, region, sum, usm_lane_count(wave));
    unit = usm_from_lane(wave, unit, leader);
    return unit == USM_NO_ROOM ? 0 : usm_block_at(heap, region, unit + sum - units);
}

USM_FN usm_block usm_bump_malloc(usm_view heap, usm_u64 units) {
    usm_block block = 0;
    if (units <= USM_WAVE_UNITS) {
        usm_lanes wave = usm_wave();
        // A constant lets the compiler make short work of the usual case.
        block = wave == USM_FULL_WAVE ? usm_bump_together(heap, (usm_u32)units, USM_FULL_WAVE)
                                      : usm_bump_together(heap, (usm_u32)units, wave);
    }
    return block ? block : usm_bump_alone(heap, units);
}
