// usm's kernel dialect: one source for CUDA, HIP and OpenCL C 1.2. It is put in front of the user's
// source and includes nothing, because run-time compilers have no headers to include.

#if defined(__OPENCL_VERSION__) || defined(__OPENCL_C_VERSION__)
#define USM_OPENCL 1
#elif defined(__HIP__)
#define USM_HIP 1
#elif defined(__CUDACC__)
#define USM_CUDA 1
#else
#error "usm's dialect needs a CUDA, HIP or OpenCL C compiler"
#endif

// The hardware, whatever the language.
#if defined(USM_CUDA) || defined(__NV_CL_C_VERSION) || defined(__NVPTX__)
#define USM_NVIDIA 1
#elif defined(__AMDGCN__)
#define USM_AMD 1
#endif

typedef signed char usm_i8;
typedef unsigned char usm_u8;
typedef short usm_i16;
typedef unsigned short usm_u16;
typedef int usm_i32;
typedef unsigned int usm_u32;

#ifdef USM_OPENCL

typedef long usm_i64;
typedef unsigned long usm_u64;

#define USM_KERNEL __kernel
#define USM_FN static inline
#define USM_PTX __asm__ __volatile__
#define USM_GLOBAL __global
#define USM_LOCAL __local
#define USM_STATIC_LOCAL __local
#define USM_DYNAMIC_LOCAL_PARAM(type, name) , __local type* name
#define USM_DYNAMIC_LOCAL(type, name) (void)name

#define usm_local_id(axis) ((usm_u32)get_local_id(axis))
#define usm_local_size(axis) ((usm_u32)get_local_size(axis))
#define usm_group_id(axis) ((usm_u32)get_group_id(axis))
#define usm_group_count(axis) ((usm_u32)get_num_groups(axis))
#define usm_global_id(axis) get_global_id(axis)
#define usm_global_size(axis) get_global_size(axis)

#define usm_barrier() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define usm_group_fence() mem_fence(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)

// OpenCL C 1.2 orders nothing between groups, and GPUs take it at its word: `mem_fence` reaches
// only the group. So each compiler is asked in its own way.
#if defined(USM_NVIDIA)
#define usm_device_fence() USM_PTX("membar.gl;" ::: "memory")
#elif defined(USM_AMD)
#define usm_device_fence() __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent")
#elif defined(__SPIR__) || defined(__SPIRV__)
// The arguments are SPIR-V's Device, and AcquireRelease | CrossWorkgroupMemory.
void __attribute__((overloadable)) __spirv_MemoryBarrier(int scope, int semantics);
#define usm_device_fence() __spirv_MemoryBarrier(1, 0x208)
#elif defined(__x86_64__) || defined(__i386__) || defined(__aarch64__)
#define usm_device_fence() __sync_synchronize()
#else
#define usm_device_fence() mem_fence(CLK_GLOBAL_MEM_FENCE)
#endif

#define usm_atomic_add atomic_add
#define usm_atomic_sub atomic_sub
#define usm_atomic_min atomic_min
#define usm_atomic_max atomic_max
#define usm_atomic_and atomic_and
#define usm_atomic_or atomic_or
#define usm_atomic_xor atomic_xor
#define usm_atomic_swap atomic_xchg
#define usm_atomic_cas atomic_cmpxchg

#define usm_popcount(bits) popcount((usm_u32)(bits))
#define usm_leading_zeros(bits) clz((usm_u32)(bits))

#else // CUDA and HIP

typedef long long usm_i64;
typedef unsigned long long usm_u64;

#define USM_KERNEL extern "C" __global__
#define USM_FN __device__ inline
#define USM_PTX asm volatile
#define USM_GLOBAL
#define USM_LOCAL
#define USM_STATIC_LOCAL __shared__
#define USM_DYNAMIC_LOCAL_PARAM(type, name)
#define USM_DYNAMIC_LOCAL(type, name)                         \
    extern __shared__ __align__(16) usm_u8 usm_local_bytes[]; \
    type* name = (type*)usm_local_bytes

#define USM_AXIS(v, axis) ((axis) == 0 ? (usm_u32)v.x : (axis) == 1 ? (usm_u32)v.y : (usm_u32)v.z)
#define usm_local_id(axis) USM_AXIS(threadIdx, axis)
#define usm_local_size(axis) USM_AXIS(blockDim, axis)
#define usm_group_id(axis) USM_AXIS(blockIdx, axis)
#define usm_group_count(axis) USM_AXIS(gridDim, axis)
#define usm_global_id(axis) ((size_t)usm_group_id(axis) * usm_local_size(axis) + usm_local_id(axis))
#define usm_global_size(axis) ((size_t)usm_group_count(axis) * usm_local_size(axis))

#define usm_barrier() __syncthreads()
#define usm_group_fence() __threadfence_block()
#define usm_device_fence() __threadfence()

#define usm_atomic_add atomicAdd
#define usm_atomic_sub atomicSub
#define usm_atomic_min atomicMin
#define usm_atomic_max atomicMax
#define usm_atomic_and atomicAnd
#define usm_atomic_or atomicOr
#define usm_atomic_xor atomicXor
#define usm_atomic_swap atomicExch
#define usm_atomic_cas atomicCAS

#define usm_popcount(bits) ((usm_u32)__popc((usm_u32)(bits)))
#define usm_leading_zeros(bits) ((usm_u32)__clz((int)(bits)))

#endif
