/* Every function of usm.h, well and badly used, on the device that USM_DEVICE selects. */
#define _POSIX_C_SOURCE 200809L
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { MIB = 1 << 20 };
static const usm_kind KINDS[] = {USM_HOST, USM_DEVICE, USM_SHARED};
static const usm_device *device;
static usm_queue *queue, *other;

static usm_stats stats(usm_kind kind) {
    usm_stats stats;
    OK(usm_device_stats(device, kind, &stats));
    return stats;
}

static void devices(void) {
    size_t count, matches = 0;
    const usm_device *found, *again;
    usm_device_info info;
    void *context;
    OK(usm_device_count(&count));
    for (size_t index = 0; index < count; index++) {
        OK(usm_device_get(index, &found));
        OK(usm_device_describe(found, &info));
        OK(usm_device_select(info.filter, &again));
        CHECK(again == found && info.name[0] && info.memory_bytes && info.compute_units);
        CHECK(strncmp(info.filter, "cuda", 4) || (info.capability_major && info.device_type == USM_GPU));
        matches += found == device;
    }
    CHECK(matches == 1);
    OK(usm_queue_device(queue, &found));
    CHECK(found == device);
    OK(usm_device_context(device, &context));
    FAILS(usm_device_get(count, &found), USM_NO_DEVICE, "among");
    FAILS(usm_device_select("native:9", &found), USM_NO_DEVICE, "native");
    REFUSED(usm_device_select("cdua", &found), "cdua");
    CHECK(found == device);
}

static void allocation(usm_kind kind) {
    usm_pointer_info info;
    void *ptr = &info;
    OK(usm_alloc(queue, kind, 0, &ptr));
    CHECK(ptr == NULL);
    OK(usm_free(NULL));
    OK(usm_free_on(queue, NULL));
    for (size_t alignment = 1; alignment <= 4 * MIB; alignment *= 4) {
        OK(usm_alloc_aligned(queue, kind, 1000, alignment, &ptr));
        CHECK((uintptr_t)ptr % alignment == 0 && (uintptr_t)ptr % 256 == 0);
        OK(usm_pointer_describe((char *)ptr + 999, &info));
        CHECK(info.base == ptr && info.bytes == 1000 && info.kind == kind && info.device == device);
        REFUSED(usm_pointer_describe((char *)ptr + 1000, &info), "no live allocation");
        CHECK(stats(kind).live_bytes == 1000);
        OK(usm_free(ptr));
    }
    REFUSED(usm_alloc_aligned(queue, kind, 1, 3, &ptr), "power of two");
    REFUSED(usm_alloc(queue, kind, SIZE_MAX, &ptr), "address");

    OK(usm_device_trim(device));
    CHECK(stats(kind).reserved_bytes == 0 && stats(kind).peak_live_bytes >= 1000);
    OK(usm_device_set_limit(device, kind, 4 * MIB));
    FAILS(usm_alloc(queue, kind, 5 * MIB, &ptr), USM_OUT_OF_MEMORY, "5.0 MiB requested");
    OK(usm_device_set_limit(device, kind, UINT64_MAX));
}

/* Often enough for the thread to reach the fast paths. */
static void bad_frees(usm_kind kind, size_t bytes) {
    for (int round = 0; round < 200; round++) {
        void *ptr;
        OK(usm_alloc(queue, kind, bytes, &ptr));
        REFUSED(usm_free_on(queue, (char *)ptr + 256), "256 bytes into");
        REFUSED(usm_free_on(queue, &round), "not allocated");
        REFUSED(usm_free_on(NULL, ptr), "queue is null");
        OK(round % 2 ? usm_free(ptr) : usm_free_on(other, ptr));
        REFUSED(usm_free_on(queue, ptr), "freed");
        REFUSED(usm_free(ptr), "freed");
    }
    CHECK(stats(kind).live_bytes == 0);
}

/* The two queues order themselves. */
static void transfers(usm_kind from, usm_kind to) {
    static const char pattern[] = "0123456789abcdef";
    char *src, *dst, back[48];
    OK(usm_alloc(queue, from, MIB, (void **)&src));
    OK(usm_alloc(other, to, MIB, (void **)&dst));
    for (size_t length = 1; length <= 16; length *= 2) {
        OK(usm_fill(queue, src, pattern, length, MIB));
        OK(usm_upload(queue, src + MIB - 3, "xyz", 3));
        OK(usm_copy(other, dst + 16, src + 16, MIB - 16));
        OK(usm_download(queue, back, dst + MIB - 48, 48));
        for (size_t index = 0; index < 45; index++) CHECK(back[index] == pattern[index % length]);
        CHECK(memcmp(back + 45, "xyz", 3) == 0);
    }
    if (to != USM_DEVICE) CHECK(dst[MIB - 1] == 'z');
    if (to == USM_SHARED) {
        OK(usm_advise(queue, dst, MIB, USM_ADVISE_READ_MOSTLY));
        OK(usm_prefetch(queue, dst, MIB, USM_TO_DEVICE));
        OK(usm_advise(queue, dst, MIB, USM_ADVISE_RESET));
        REFUSED(usm_prefetch(queue, dst, MIB, 0), "location");
        REFUSED(usm_advise(queue, dst, MIB, 9), "advice");
    } else {
        REFUSED(usm_prefetch(queue, dst, MIB, USM_TO_HOST), "not shared");
    }
    OK(usm_copy(queue, NULL, NULL, 0));
    REFUSED(usm_copy(queue, dst + 1, src, MIB), "does not lie within");
    REFUSED(usm_copy(queue, dst + 1, dst, 2), "overlap");
    REFUSED(usm_copy(queue, dst, back, 1), "not allocated");
    REFUSED(usm_upload(queue, dst, src, 1), "usm_copy");
    REFUSED(usm_download(queue, NULL, src, 1), "null");
    REFUSED(usm_fill(queue, dst, pattern, 3, 6), "not 3");
    REFUSED(usm_fill(queue, dst, pattern, 4, 6), "whole number");
    OK(usm_free_on(queue, src));
    OK(usm_free_on(queue, dst));
}

/* The CPU's write must not be undone by the fill that the last owner left behind. */
static void fresh_memory_is_the_cpus(usm_kind kind) {
    char *ptr;
    for (int round = 0; round < 3; round++) {
        OK(usm_alloc(queue, kind, 16 * MIB, (void **)&ptr));
        ptr[16 * MIB - 1] = 'c';
        OK(usm_queue_wait(queue));
        CHECK(ptr[16 * MIB - 1] == 'c');
        OK(usm_fill(queue, ptr, "d", 1, 16 * MIB));
        OK(usm_free_on(queue, ptr));
    }
}

/* Wraps the stream that it is lent, where the backend can. */
static void use_stream(void *stream, void *ptr) {
    usm_queue *wrapped;
    usm_status status = usm_queue_wrap(device, stream, &wrapped);
    CHECK(status == USM_OK || status == USM_UNSUPPORTED);
    OK(usm_fill(status == USM_OK ? wrapped : queue, ptr, "w", 1, 1));
    if (status == USM_OK) OK(usm_queue_destroy(wrapped));
}

static void lending(void) {
    void *ptr;
    char back = 0;
    OK(usm_alloc(queue, USM_DEVICE, 1, &ptr));
    OK(usm_queue_lend(queue, use_stream, ptr));
    OK(usm_download(other, &back, ptr, 1));
    CHECK(back == 'w');
    OK(usm_free(ptr));
}

static void null_handles(void) {
    usm_device_info info;
    usm_stats figures;
    usm_queue *made;
    const usm_device *found;
    void *ptr = &info;
    const usm_status statuses[] = {
        usm_device_count(NULL),               usm_device_get(0, NULL),
        usm_device_select(NULL, NULL),        usm_device_describe(NULL, &info),
        usm_device_context(NULL, &ptr),       usm_device_stats(NULL, USM_HOST, &figures),
        usm_device_stats(device, 0, &figures), usm_device_set_limit(NULL, USM_HOST, 0),
        usm_device_trim(NULL),                usm_queue_create(NULL, &made),
        usm_queue_create(device, NULL),       usm_queue_wrap(NULL, NULL, &made),
        usm_queue_destroy(NULL),              usm_queue_device(NULL, &found),
        usm_queue_wait(NULL),                 usm_queue_lend(queue, NULL, NULL),
        usm_alloc(NULL, USM_DEVICE, 1, &ptr), usm_alloc(queue, USM_DEVICE, 1, NULL),
        usm_alloc(queue, 4, 1, &ptr),         usm_pointer_describe(NULL, NULL),
        usm_copy(NULL, ptr, ptr, 1),          usm_fill(queue, NULL, "x", 1, 1),
    };
    for (size_t index = 0; index < sizeof statuses / sizeof *statuses; index++)
        CHECK(statuses[index] == USM_INVALID_ARGUMENT);
    CHECK(ptr == &info && stats(USM_DEVICE).live_bytes == 0);
}

static void forking(void) {
    void *ptr;
    int status;
    OK(usm_alloc(queue, USM_DEVICE, 1, &ptr));
    pid_t child = fork();
    if (child == 0)
        _exit(usm_free_on(queue, ptr) != USM_FORKED || usm_alloc(queue, USM_DEVICE, 1, &ptr) != USM_FORKED);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    OK(usm_free(ptr));
}

int main(void) {
    CHECK(usm_last_error()[0] == 0);
    OK(usm_device_select(NULL, &device));
    OK(usm_queue_create(device, &queue));
    OK(usm_queue_create(device, &other));
    devices();
    for (int index = 0; index < 3; index++) {
        allocation(KINDS[index]);
        bad_frees(KINDS[index], 4096);
        bad_frees(KINDS[index], MIB);
    }
    for (int index = 0; index < 9; index++) transfers(KINDS[index / 3], KINDS[index % 3]);
    fresh_memory_is_the_cpus(USM_HOST);
    fresh_memory_is_the_cpus(USM_SHARED);
    lending();
    null_handles();
    forking();
    OK(usm_queue_destroy(queue));
    OK(usm_queue_destroy(other));
    return 0;
}
