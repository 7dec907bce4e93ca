// What a heap begins with. `layout.rs` writes it and places everything else. All of a heap's
// bookkeeping is 32-bit words, so it is the same on every device.

// Sizes are counted in units of 16 bytes.
#define USM_UNIT 16
// The words of a cache line. Words that different groups change often are this far apart.
#define USM_LINE 32

// Where the count of failures is, in two words with the low one first, and where the tables begin.
#define USM_FAILURES_AT USM_LINE
#define USM_TABLES_AT (2 * USM_LINE)

typedef struct __attribute__((aligned(16))) {
    usm_u32 pages;     // 0 in bump mode
    usm_u32 shards;    // a power of two
    usm_u32 part_size; // the units of a page, a power of two; in bump mode, of a region
    usm_u32 blocks_at; // where the first block is, in units
} usm_heap_shape;

typedef USM_GLOBAL usm_heap_shape* usm_heap;
typedef USM_GLOBAL usm_u32* usm_words;
typedef USM_GLOBAL usm_u8* usm_block;

// A heap with its shape read once. Fences empty the nearest cache, so reading it at each use would
// send the whole device to one line.
typedef struct {
    usm_words words;
    usm_u32 pages, shards, part_size, blocks_at;
} usm_view;

USM_FN usm_view usm_view_of(usm_heap heap) {
    usm_heap_shape shape = *heap;
    usm_view view = {(usm_words)heap, shape.pages, shape.shards, shape.part_size, shape.blocks_at};
    return view;
}

// Four words for one load. Like every load of a word that others change, it may be stale back to
// this work-item's last fence, so it only says where to try an atomic.
typedef struct __attribute__((aligned(16))) {
    usm_u32 a, b, c, d;
} usm_quad;

USM_FN usm_quad usm_peek_quad(usm_words words) { return *(USM_GLOBAL usm_quad*)words; }
USM_FN usm_u32 usm_peek(usm_words word) { return *(volatile USM_GLOBAL usm_u32*)word; }

#ifdef USM_AMD

// AMD's GPUs send atomics on the CPU's memory over PCIe, which has only add, swap and
// compare-and-swap. The others can be dropped without a word, so the heap does not use them.
USM_FN usm_u32 usm_rewrite(usm_words word, usm_u32 clear, usm_u32 set, usm_u32 most) {
    for (usm_u32 expected = usm_peek(word);;) {
        usm_u32 before = usm_atomic_cas(word, expected, usm_min((expected & ~clear) | set, most));
        if (before == expected) return before;
        expected = before;
    }
}

#define usm_set_bits(word, bits) usm_rewrite(word, 0, bits, ~0u)
#define usm_clear_bits(word, bits) usm_rewrite(word, bits, 0, ~0u)
#define usm_lower_to(word, most) usm_rewrite(word, 0, 0, most)

#else

#define usm_set_bits(word, bits) usm_atomic_or(word, bits)
#define usm_clear_bits(word, bits) usm_atomic_and(word, ~(bits))
#define usm_lower_to(word, most) usm_atomic_min(word, most)

#endif

USM_FN usm_block usm_block_at(usm_view heap, usm_u32 part, usm_u32 unit) {
    size_t units = (size_t)part * heap.part_size + (heap.blocks_at + unit);
    return (usm_block)heap.words + units * USM_UNIT;
}

// Spreads consecutive numbers evenly over `0..range`.
USM_FN usm_u32 usm_spread(usm_u32 number, usm_u32 range) {
    return (usm_u32)((usm_u64)(number * 0x9e3779b9u) * range >> 32);
}

USM_FN usm_u32 usm_group_number(void) {
    return usm_group_id(0) + 40503 * usm_group_id(1) + 30011 * usm_group_id(2);
}

// The shard that this work-item's group tries first.
USM_FN usm_u32 usm_home(usm_view heap) { return usm_group_number() & (heap.shards - 1); }

// Whether one lane may speak for the wave. Lanes are free to pass different heaps.
USM_FN bool usm_all_share(usm_lanes wave, usm_view heap) {
    usm_u64 address = (size_t)heap.words;
    return !usm_ballot(wave, usm_wide_from_lane(wave, address, usm_last_lane(wave)) != address);
}
