// Lets the host's compiler read the kernels: CUDA's words, and what kernels/machine.cuh provides.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads, blocks)
#define __noinline__
// Blocks run one at a time.
#define __shared__ static
#define __uint_as_float std::bit_cast<float, unsigned>
#define __float_as_uint std::bit_cast<unsigned, float>
#define __float2int_rz(value) (std::isnan(value) ? 0 : int(value))
#define __syncwarp __syncthreads
#define atomicAdd(address, value) (*(address) += (value))

using std::min;

struct Index {
    unsigned x;
};
static Index threadIdx, blockIdx, blockDim;

static void __syncthreads();
static float* shared_memory();

inline void copy_async(float* to, const float* from, bool is_inside) {
    for (int lane = 0; lane < 4; lane++) to[lane] = is_inside ? from[lane] : 0.0f;
}
inline void end_copy_group() {}
template <int> void await_copy_groups() {}
inline void await_previous_kernel() {}
