// The header from C++: a container on shared memory, and threads that race to free.
#include <atomic>
#include <new>
#include <numeric>
#include <thread>
#include <vector>

#include "check.h"

static usm_queue *queue;

template <class T> struct Shared {
    using value_type = T;
    T *allocate(size_t count) {
        void *ptr;
        if (usm_alloc(queue, USM_SHARED, count * sizeof(T), &ptr) != USM_OK) throw std::bad_alloc();
        return static_cast<T *>(ptr);
    }
    void deallocate(T *ptr, size_t) { OK(usm_free(ptr)); }
    bool operator==(Shared) const { return true; }
    bool operator!=(Shared) const { return false; }
};

static void container() {
    std::vector<int, Shared<int>> values;
    for (int value = 0; value < 10000; value++) values.push_back(value);
    OK(usm_copy(queue, &values[5000], &values[0], 5000 * sizeof(int)));
    OK(usm_queue_wait(queue));
    CHECK(std::accumulate(values.begin(), values.end(), 0) == 4999 * 5000);
}

static void each_block_is_freed_once() {
    std::vector<void *> blocks(20000);
    for (size_t index = 0; index < blocks.size(); index++)
        OK(usm_alloc(queue, USM_DEVICE, 1 + index % 1000, &blocks[index]));
    std::atomic<size_t> freed{0};
    auto free_all = [&] {
        for (void *block : blocks) freed += usm_free_on(queue, block) == USM_OK;
    };
    std::thread second(free_all), third(free_all);
    free_all();
    second.join();
    third.join();
    CHECK(freed == blocks.size());
}

int main() {
    const usm_device *device;
    usm_stats stats;
    OK(usm_device_select(nullptr, &device));
    OK(usm_queue_create(device, &queue));
    container();
    each_block_is_freed_once();
    for (usm_kind kind : {USM_DEVICE, USM_SHARED}) {
        OK(usm_device_stats(device, kind, &stats));
        CHECK(stats.live_bytes == 0);
    }
    // Each thread has its own last error.
    REFUSED(usm_queue_wait(nullptr), "queue");
    std::thread([] { REFUSED(usm_device_trim(nullptr), "device"); }).join();
    CHECK(strstr(usm_last_error(), "queue"));
    OK(usm_queue_destroy(queue));
}
