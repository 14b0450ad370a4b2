// What all kernels share. Each structure that a kernel is given has a twin in src/arguments.rs.
//
// The compiler is told not to fuse, so every operation rounds as it is written, and it is written
// in the order of the processor's code.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// Rows are padded to a multiple of 16 floats.
struct Matrix {
    float* data;
    u64 stride;
    int rows, columns;

    __device__ float* at(int row, int column) const { return data + (u64(u32(row)) * u32(stride) + column); }
};

// One row of a step. Every shard has equally many, so some rows have no image.
struct Sample {
    const u8* image;
    u64 number;
    u32 epoch;
    u32 label;
};

// Each sample's random numbers for one purpose.
struct Draws {
    u32* words;
    u64 words_per_sample;
};

// What one access reads or writes.
template <int COUNT> struct alignas(4 * COUNT) Floats {
    float lanes[COUNT];

    __device__ float& operator[](int lane) { return lanes[lane]; }
};

template <int COUNT> __device__ inline Floats<COUNT>& floats_at(float* address) {
    return *reinterpret_cast<Floats<COUNT>*>(address);
}

// Calls visit(0), visit(1) and so on, unrolled, so that arrays can stay in registers.
template <int COUNT, class Visit> __device__ inline void repeat(Visit visit) {
#pragma unroll
    for (int index = 0; index < COUNT; index++) visit(index);
}

__device__ inline float flush(float value) { return fabsf(value) < 1e-30f ? 0.0f : value; }

// e^x for x <= 0.
__device__ inline float exponential(float x) {
    const float LN_2_HIGH = 355.0f / 512.0f;
    const float LN_2_LOW = float(0.6931471805599453 - 355.0 / 512.0);
    const float FACTORIALS[] = {720, 120, 24, 6, 2, 1, 1};
    const float n = rintf(x * 1.44269504088896341f), rest = x - n * LN_2_HIGH - n * LN_2_LOW;
    float series = 1.0f / 5040.0f;
    repeat<7>([&](int term) { series = series * rest + 1.0f / FACTORIALS[term]; });
    return x < -40.0f ? 0.0f : series * __uint_as_float((u32(__float2int_rz(n)) + 127) << 23);
}

// ln x for a finite x >= 1.
__device__ inline float logarithm(float x) {
    const u32 n = (__float_as_uint(x) >> 23) - 127;
    const float rest = __uint_as_float(__float_as_uint(x) - (n << 23));
    const float ratio = (rest - 1.0f) / (rest + 1.0f);
    float series = 0.0f;
    repeat<7>([&](int term) { series = series * (ratio * ratio) + 2.0f / float(13 - 2 * term); });
    return float(n) * 0.6931471805599453f + ratio * series;
}

__device__ inline float sigmoid(float x) {
    const float small = exponential(-fabsf(x));
    return (x < 0.0f ? small : 1.0f) / (1.0f + small);
}
