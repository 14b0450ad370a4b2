// What all kernels share. Each structure has a twin in src/arguments.rs.
//
// The compiler is told not to fuse, so every operation rounds as it is written, and it is written
// in the order of the processor's kernels.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// So many floats follow the last row of a buffer.
constexpr int SLACK = 256;

// Rows are padded to a multiple of 16 floats.
struct Rows {
    float* data;
    int stride;
    // With the padding.
    int width;

    __device__ float* at(int row, int column) const { return data + (u64)row * stride + column; }
};

// Kept both ways round, so that every product reads both of its operands row by row.
struct Matrix {
    Rows straight;
    // Without data if nothing reads it.
    Rows transposed;
};

// One row of a step. Shards have equally many, so some rows have no image.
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

template <int COUNT> struct alignas(4 * COUNT) Floats {
    float lanes[COUNT];

    __device__ float& operator[](int lane) { return lanes[lane]; }
};

template <int COUNT> __device__ inline Floats<COUNT>& floats_at(float* address) {
    return *reinterpret_cast<Floats<COUNT>*>(address);
}

__device__ inline float flush(float value) { return fabsf(value) < 1e-30f ? 0.0f : value; }

// e^x for x <= 0.
__device__ inline float exponential(float x) {
    if (x < -40.0f) return 0.0f;
    const float LN_2_HIGH = 355.0f / 512.0f;
    const float LN_2_LOW = float(0.6931471805599453 - 355.0 / 512.0);
    float halvings = rintf(x * 1.44269504088896341f);
    float rest = x - halvings * LN_2_HIGH - halvings * LN_2_LOW;
    float series = 1.0f / 5040.0f;
    const float FACTORIALS[] = {720, 120, 24, 6, 2, 1, 1};
#pragma unroll
    for (int term = 0; term < 7; term++) series = series * rest + 1.0f / FACTORIALS[term];
    return series * __uint_as_float(u32(__float2int_rz(halvings) + 127) << 23);
}

__device__ inline float sigmoid(float x) {
    float small = exponential(-fabsf(x));
    return (x < 0.0f ? small : 1.0f) / (1.0f + small);
}
