/* Under USM_DEBUG, freeing memory whose guard was overwritten panics. C gets a code instead. */
#include "check.h"

int main(void) {
    const usm_device *device;
    usm_queue *queue;
    char *ptr;
    OK(usm_device_select(NULL, &device));
    OK(usm_queue_create(device, &queue));
    for (int end = 10; end >= 9; end--) {
        OK(usm_alloc(queue, USM_HOST, 10, (void **)&ptr));
        ptr[end] = 0;
        usm_status status = usm_free_on(queue, ptr);
        CHECK(status == (end == 10 ? USM_INTERNAL_ERROR : USM_OK));
        CHECK(strstr(usm_last_error(), "byte 10 of the host buffer"));
    }
    return 0;
}
