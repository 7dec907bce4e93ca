// The kernels of the `heap` group. USM, MALLOC or COUNTERS is defined, to pick the allocator.

typedef USM_GLOBAL usm_u32* words;

#if defined(USM)

#define take(heap, bytes) usm_malloc(heap, bytes)
#define give(heap, block) usm_free(heap, block)

#elif defined(MALLOC)

#define take(heap, bytes) malloc(bytes)
#define give(heap, block) free(block)

#elif defined(COUNTERS)

// Counters a line apart, each with its share of the SIZE bytes that follow, and no checks. A warp
// adds once, so it must be whole.
USM_FN USM_GLOBAL void* take(usm_heap heap, usm_u32 bytes) {
    usm_u32 which = usm_group_id(0) % COUNTERS, units = (bytes + 15) / 16, sum = units, first = 0;
    words counter = (words)heap + 32 * which;
#ifdef USM_CUDA
    usm_u32 lane = usm_local_id(0) % 32;
    for (usm_u32 reach = 1; reach < 32; reach *= 2) {
        usm_u32 theirs = __shfl_up_sync(~0u, sum, reach);
        if (lane >= reach) sum += theirs;
    }
    if (lane == 31) first = usm_atomic_add(counter, sum);
    first = __shfl_sync(~0u, first, 31);
#else
    first = usm_atomic_add(counter, sum);
#endif
    usm_u64 start = 128 * COUNTERS + (usm_u64)SIZE / COUNTERS * which;
    return (USM_GLOBAL usm_u8*)heap + start + (usm_u64)(first + sum - units) * 16;
}

#define give(heap, block) (void)0

#endif

typedef struct {
    usm_u32 least, spread, seed;
} sizes;

#define PARAMETERS usm_heap heap, USM_GLOBAL usm_u64* blocks, sizes of, words counts
enum { FAILED, WRONG, BYTES };

USM_FN usm_u32 draw(usm_u32 i, usm_u32 seed) {
    usm_u32 x = i + seed * 0x1000193u;
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
}

USM_FN usm_u32 size_of(usm_u32 i, sizes of) {
    return of.spread ? of.least + (usm_u32)((usm_u64)draw(i, of.seed) * of.spread >> 32) : of.least;
}

USM_KERNEL void allocate(PARAMETERS) {
    usm_u32 i = usm_global_id(0);
    blocks[i] = (size_t)take(heap, size_of(i, of));
}

USM_KERNEL void release(PARAMETERS) {
    give(heap, (words)(size_t)blocks[usm_global_id(0)]);
}

// Writes its owner's number to every word of a block, or checks it, with 32 work-items to a block.
USM_FN void visit(USM_GLOBAL usm_u64* blocks, sizes of, words counts, bool writes) {
    usm_u32 i = usm_global_id(0);
    bool wrong = blocks[i] % 16 != 0;
    for (usm_u32 owner = i & ~31u; owner <= (i | 31); owner++) {
        words block = (words)(size_t)blocks[owner];
        usm_u32 end = block ? (size_of(owner, of) + 3) / 4 : 0;
        for (usm_u32 at = i % 32; at < end; at += 32) {
            if (writes) block[at] = owner;
            wrong |= block[at] != owner;
        }
    }
    if (wrong) usm_atomic_add(counts + WRONG, 1u);
    if (!blocks[i]) usm_atomic_add(counts + FAILED, 1u);
}

USM_KERNEL void paint(PARAMETERS) { visit(blocks, of, counts, true); }
USM_KERNEL void check(PARAMETERS) { visit(blocks, of, counts, false); }

USM_KERNEL void tally(PARAMETERS) {
    usm_u32 i = usm_global_id(0);
    usm_atomic_add(counts + (blocks[i] ? BYTES : FAILED), blocks[i] ? size_of(i, of) : 1u);
}

// Keeps the device busy while the next kernel is enqueued, so that the CPU is not timed.
USM_KERNEL void pause(PARAMETERS) {
#ifdef USM_CUDA
    for (usm_i64 start = clock64(); usm_global_id(0) == 0 && clock64() - start < 200000;) {}
#endif
}

// Degrees are from 2 to 1,023, and each doubling is half as likely.
USM_FN usm_u32 degree_of(usm_u32 vertex, sizes of) {
    usm_u32 random = draw(vertex, of.seed), least = 2 << usm_leading_zeros(random | 1 << 23);
    return least + random % least;
}

// Each vertex appends its edges one by one, to a list that moves when it is full and grows by half.
USM_KERNEL void grow(PARAMETERS) {
    usm_u32 vertex = usm_global_id(0), room = 0;
    words list = 0;
    for (usm_u32 length = 0, degree = degree_of(vertex, of); length < degree; length++) {
        if (length == room) {
            room += room / 2 + 1 + draw(vertex, length) % 4;
            words larger = (words)take(heap, 4 * room);
            for (usm_u32 at = 0; larger && at < length; at++) larger[at] = list[at];
            give(heap, list);
            list = larger;
            if (!list) break;
        }
        list[length] = draw(vertex, length);
    }
    blocks[vertex] = (size_t)list;
}

USM_KERNEL void walk(PARAMETERS) {
    usm_u32 vertex = usm_global_id(0);
    words list = (words)(size_t)blocks[vertex];
    if (!list) usm_atomic_add(counts + FAILED, 1u);
    for (usm_u32 at = 0; list && at < degree_of(vertex, of); at++) {
        if (list[at] != draw(vertex, at)) usm_atomic_add(counts + WRONG, 1u);
    }
}
