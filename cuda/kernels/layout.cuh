// Kernels that only move values.
#pragma once

struct Transpose {
    Matrix matrix;
    u64 rows;
};

// A block of 256 threads takes a square of 32 x 32.
extern "C" __global__ void transpose(const Transpose job) {
    __shared__ float square[32][33];
    const int rows = job.rows, columns = job.matrix.straight.width, across = (columns + 31) / 32;
    const int top = blockIdx.x / across * 32, left = blockIdx.x % across * 32, x = threadIdx.x % 32;
#pragma unroll
    for (int y = threadIdx.x / 32, round = 0; round < 4; y += 8, round++) {
        if (top + y < rows && left + x < columns) square[y][x] = *job.matrix.straight.at(top + y, left + x);
    }
    __syncthreads();
#pragma unroll
    for (int y = threadIdx.x / 32, round = 0; round < 4; y += 8, round++) {
        if (top + x < rows && left + y < columns) *job.matrix.transposed.at(left + y, top + x) = square[x][y];
    }
}

// Between the packed layout of the wire and the whole rows that the kernels work on.
struct Repack {
    Floats<4>*packed, *whole_rows;
    // For each packed line of the parameters, its place among the whole rows.
    const u32* places;
    u32 parameter_lines, lines;
    u64 is_packing;
};

// A thread takes a quarter of a line.
extern "C" __global__ void repack(const Repack job) {
    const u64 quarter = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (quarter / 4 >= job.lines) return;
    const u32 line = quarter / 4, within = line % job.parameter_lines;
    Floats<4>& whole = job.whole_rows[u64(line - within + job.places[within]) * 4 + quarter % 4];
    if (job.is_packing) job.packed[quarter] = whole;
    else whole = job.packed[quarter];
}
