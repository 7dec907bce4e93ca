// The kernels of `kernels.rs` and `launches.rs`.

USM_KERNEL void add(USM_GLOBAL const usm_u32* from, USM_GLOBAL usm_u32* to, usm_u32 amount) {
    to[usm_global_id(0)] = from[usm_global_id(0)] + amount;
}

USM_KERNEL void nothing() {}

typedef struct {
    usm_u32 a, b, c;
} triple;

USM_KERNEL void values(usm_u8 a, usm_u64 b, usm_i16 c, triple d, float e,
                       USM_GLOBAL const usm_u8* absent, USM_GLOBAL usm_u64* out) {
    out[0] = a;
    out[1] = b;
    out[2] = -c;
    out[3] = d.a + 10 * d.b + 100 * d.c;
    out[4] = (usm_u64)(e * 2);
    out[5] = absent == 0;
}

// Each work-item writes its group and its place in the group, in hexadecimal digits.
USM_KERNEL void places(USM_GLOBAL usm_u32* out) {
    size_t at = 0;
    usm_u32 digits = 0;
    for (int axis = 2; axis >= 0; axis--) {
        at = at * usm_global_size(axis) + usm_global_id(axis);
        digits = digits << 8 | usm_group_id(axis) << 4 | usm_local_id(axis);
    }
    out[at] = digits;
}

// Reverses each group's values, through the far end of `words` words and then through a fixed array.
USM_KERNEL void reverse(USM_GLOBAL usm_u32* x, usm_u32 words USM_DYNAMIC_LOCAL_PARAM(usm_u32, far)) {
    USM_STATIC_LOCAL usm_u32 fixed[64];
    USM_DYNAMIC_LOCAL(usm_u32, far);
    usm_u32 i = usm_local_id(0), n = usm_local_size(0);
    far[words - 1 - i] = x[usm_global_id(0)];
    usm_barrier();
    fixed[i ^ 1] = far[words - n + (i ^ 1)];
    usm_barrier();
    x[usm_global_id(0)] = fixed[i];
}

USM_KERNEL void increment_through(USM_GLOBAL const usm_u64* addresses) {
    *(USM_GLOBAL usm_u32*)addresses[usm_global_id(0)] += 1;
}
