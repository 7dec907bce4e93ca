// The kernels of `heap.rs`.

typedef USM_GLOBAL usm_u32* words;

// Each work-item frees its block and allocates another, whose first word is its number. Every
// third uses the other heap.
USM_KERNEL void replace(usm_heap one, usm_heap other, USM_GLOBAL const usm_u64* sizes,
                        USM_GLOBAL usm_u64* blocks, usm_u32 count) {
    usm_u32 i = usm_global_id(0);
    if (i >= count) return;
    usm_heap heap = i % 3 == 2 ? other : one;
    usm_free(heap, (words)(size_t)blocks[i]);
    words block = (words)usm_malloc(heap, sizes[i]);
    if (block) *block = i;
    blocks[i] = (size_t)block;
}

// Whether a block still is as `churn` wrote it: a length, and then a stamp in every eighth word.
USM_FN bool is_intact(volatile USM_GLOBAL usm_u32* block) {
    usm_u32 length = block[0], stamp = block[1];
    bool intact = length == (stamp & 0xffff);
    for (usm_u32 at = 1; intact && at < length; at += 8) intact = block[at] == stamp;
    return intact;
}

// Each work-item, at its own pace, makes blocks of up to `most` words, swaps each for another's
// through a mailbox, and checks and frees what it got. A mailbox holds an offset from the heap.
// With `most` 0, each work-item only empties its own mailbox.
USM_KERNEL void churn(usm_heap heap, words mailboxes, usm_u32 count, usm_u32 most, words broken) {
    usm_u32 i = usm_global_id(0), random = i;
    for (usm_u32 step = 0; step < (most ? 8 + i % 5 : 1); step++) {
        random = (random ^ random >> 15) * 0x2c1b3c6du + 1;
        usm_u32 mail = 0;
        if (most) {
            if (random >> 30 == 0) continue;
            usm_u32 length = 2 + (random >> 8) % most;
            words block = (words)usm_malloc(heap, 4 * length);
            if (block) {
                block[0] = length;
                for (usm_u32 at = 1; at < length; at += 8) block[at] = i << 16 | length;
                mail = (usm_u32)(block - (words)heap);
            }
        }
        usm_device_fence();
        mail = usm_atomic_swap(mailboxes + (most ? i + step * 97 : i) % count, mail);
        usm_device_fence();
        if (!mail) continue;
        if (!is_intact((words)heap + mail)) usm_atomic_add(broken, 1u);
        usm_free(heap, (words)heap + mail);
    }
}
