// Blocks of up to a page. A block is got in two steps: a reservation in a page's count, which pins
// the page to its class and proves that a slot is vacant, and then a bit in the page's slot bitmap.

#define USM_NO_PAGE 0xffffffffu

typedef struct {
    usm_u32 page;
    usm_u32 first; // the page's count before; slots from here are vacant unless some were freed
    usm_u32 count; // of slots reserved
} usm_grant;

// Reserves up to `wanted` slots in a page that the index calls free (`fresh`) or of this class.
USM_FN usm_grant usm_reserve_in(usm_view heap, usm_u32 page, bool fresh, usm_u32 tag,
                                usm_u32 capacity, usm_u32 wanted) {
    usm_grant grant = {page, 0, 0};
    usm_u32 claim = tag << USM_TAG_SHIFT, before = claim;
    if (fresh) before = usm_claim(heap, page, claim + wanted);
    if (usm_tag(before) != USM_FREE) {
        if (usm_tag(before) != tag) return grant;
        before = usm_atomic_add(usm_state(heap, page), wanted);
        claim = 0;
    }
    usm_u32 after = before + claim + wanted;
    if (usm_tag(after) == tag) {
        grant.first = usm_count(before);
        grant.count = usm_min(wanted, capacity - usm_min(grant.first, capacity));
        if (!claim && grant.first + wanted < capacity) return grant;
    }
    usm_announce(heap, page, usm_offer(heap, before), usm_offer(heap, after));
    if (grant.count < wanted) usm_release(heap, page, wanted - grant.count);
    return grant;
}

// Reserves in the lowest row of a shard that has room, in a page already begun if there is one.
USM_FN usm_grant usm_reserve_from(usm_view heap, usm_u32 shard, usm_u32 tag, usm_u32 capacity,
                                  usm_u32 wanted) {
    usm_grant grant = {0, 0, 0};
    // Each class starts at a page of its own, so that they do not fight over free ones.
    usm_u32 start = 11 * tag, tried = 0;
    for (usm_u32 row = 0; row < USM_ROWS && !grant.count;) {
        usm_u32 fresh = usm_peek(usm_column(heap, USM_FREE, shard) + row) & ~tried;
        usm_u32 begun = usm_peek(usm_column(heap, tag, shard) + row) & ~tried;
        if (!(fresh | begun)) {
            row++;
            tried = 0;
            continue;
        }
        usm_u32 bit = usm_first_from(begun && !tried ? begun : fresh | begun, start);
        usm_u32 page = (row * heap.shards + shard) * 32 + bit;
        grant = usm_reserve_in(heap, page, !(begun >> bit & 1), tag, capacity, wanted);
        tried |= 1u << bit;
        // The count that beat us says how many pages those ahead of us will fill.
        if (!grant.count) start = bit + (grant.first >> usm_highest(capacity));
    }
    return grant;
}

// Whether a shard offers this class nothing, by a few wide loads.
USM_FN bool usm_is_barren(usm_view heap, usm_u32 shard, usm_u32 tag) {
    usm_u32 any = 0;
#pragma unroll 1
    for (usm_u32 row = 0; row < USM_ROWS; row += 4) {
        usm_quad fresh = usm_peek_quad(usm_column(heap, USM_FREE, shard) + row);
        usm_quad begun = usm_peek_quad(usm_column(heap, tag, shard) + row);
        any |= fresh.a | fresh.b | fresh.c | fresh.d | begun.a | begun.b | begun.c | begun.d;
    }
    return !any;
}

// Reserves between 1 and `wanted` slots in one page, or none if no page has room.
USM_FN usm_grant usm_reserve(usm_view heap, usm_u32 tag, usm_u32 capacity, usm_u32 wanted) {
    usm_u32 shards = heap.shards, shard = usm_home(heap);
    // Twice round, because one look can miss a page that is moving between bitmaps.
    for (usm_u32 left = 2 * shards;;) {
        usm_grant grant = usm_reserve_from(heap, shard, tag, capacity, wanted);
        if (grant.count) return grant;
        do {
            if (!left) return grant;
            if (left == shards || left == 2 * shards) usm_device_fence();
            left--;
            shard = (shard + 1) & (shards - 1);
        } while (usm_is_barren(heap, shard, tag));
    }
}

// Takes any vacant slot, for a caller whose reservation proves that there is one. It goes round
// again only if another work-item took the slot that it was coming to.
USM_FN usm_u32 usm_take_any_slot(usm_words slots, usm_u32 capacity, usm_u32 seed) {
    for (usm_u32 first = usm_spread(seed, capacity) & ~127u;;) {
        usm_quad taken = usm_peek_quad(slots + first / 32);
        usm_u32 end = usm_min(first + 128, capacity);
        if ((taken.a & taken.b & taken.c & taken.d) == ~0u) first = end;
#pragma unroll 1
        for (; first < end; first += 32) {
            for (usm_u32 vacant = usm_bits(0, end - first) & ~taken.a; vacant;) {
                usm_u32 bit = usm_first_from(vacant, seed);
                vacant &= ~usm_set_bits(slots + first / 32, 1u << bit);
                if (vacant >> bit & 1) return first + bit;
            }
            taken.a = taken.b, taken.b = taken.c, taken.c = taken.d;
        }
        if (end == capacity) {
            first = 0;
            usm_device_fence();
        }
    }
}

USM_FN usm_block usm_small_malloc(usm_view heap, usm_u32 units) {
    usm_u32 tag = usm_class_of(units), size = usm_class_units(tag);
    usm_u32 capacity = heap.part_size / size;
    usm_lanes wave = usm_wave();
    usm_lanes team = usm_all_share(wave, heap) ? usm_lanes_alike(wave, tag) : usm_this_lane();
    // A slot past the capacity means that the one guessed was taken.
    usm_u32 page = USM_NO_PAGE, slot = 0;
    // The teams of all classes go through each round together. A team needs another round when its
    // page had room for only some.
    for (usm_lanes waiting = wave; waiting; waiting = usm_ballot(wave, team)) {
        team &= waiting;
        usm_grant grant = {0, 0, 0};
        if (team >> usm_lane() == 1) { // its last lane leads
            grant = usm_reserve(heap, tag, capacity, usm_min(usm_lane_count(team), capacity));
        }
        usm_u32 leader = usm_last_lane(team | usm_this_lane());
        usm_u32 rank = usm_lane_count(team & usm_lanes_before());
        grant.page = usm_from_lane(wave, grant.page, leader);
        grant.first = usm_from_lane(wave, grant.first, leader);
        grant.count = usm_from_lane(wave, grant.count, leader);

        // The first lane in each word of the bitmap sets the bits of all.
        bool granted = rank < grant.count;
        usm_u32 guess = grant.first + rank, taken = 0;
        bool sets = granted && (rank == 0 || guess % 32 == 0);
        if (sets) {
            usm_u32 bits = usm_bits(guess % 32, grant.count - rank);
            taken = usm_set_bits(usm_slots(heap, grant.page) + guess / 32, bits);
        }
        usm_lanes setters = usm_ballot(wave, sets) & team;
        taken = usm_from_lane(wave, taken, sets ? usm_lane() : usm_previous_lane(setters));
        if (granted) {
            page = grant.page;
            slot = taken >> guess % 32 & 1 ? guess + capacity : guess;
        }
        if (granted || !grant.count) team = 0;
    }
    if (slot >= capacity) slot = usm_take_any_slot(usm_slots(heap, page), capacity, slot);
    // The block's last owner is done with it before this one begins.
    usm_device_fence();
    usm_wave_fence(wave);
    return page == USM_NO_PAGE ? 0 : usm_block_at(heap, page, slot * size);
}

// Frees the block `unit` units into a page of class `tag`.
USM_FN void usm_small_free(usm_view heap, usm_block block, usm_u32 page, usm_u32 unit,
                           usm_u32 tag) {
    // Every use of the block ends before its next owner can have it.
    usm_lanes wave = usm_wave();
    usm_wave_fence(wave);
    usm_device_fence();
    usm_u32 size = usm_class_units(tag), slot = unit / size;
    // Lanes with neighbouring slots of one word form a chain, and its last lane frees them all.
    usm_u64 previous = usm_wide_from_lane(wave, (size_t)block, usm_previous_lane(wave));
    bool follows = slot % 32 != 0 && previous + size * USM_UNIT == (size_t)block;
    usm_lanes firsts = usm_ballot(wave, !follows);
    usm_lanes so_far = usm_lanes_before() | usm_this_lane(), later = wave & ~so_far;
    if (later & (0 - later) & ~firsts) return;
    usm_u32 count = usm_lane_count((wave & so_far) >> usm_last_lane(firsts & so_far));
    usm_clear_bits(usm_slots(heap, page) + slot / 32, usm_bits(slot % 32 + 1 - count, count));
    // No fence between the two. A bit that clears late only makes its next taker look again.
    usm_release(heap, page, count);
}
