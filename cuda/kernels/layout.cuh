// Between the packed layout of the wire and the whole rows that the kernels work on.
#pragma once

struct Repack {
    Floats<4>*packed, *whole_rows;
    // For each packed line of the parameters, its place among the whole rows.
    const u32* places;
    u32 parameter_lines, lines;
    u64 is_packing;
};

// A thread takes a quarter of a line.
extern "C" __global__ void repack(const Repack job) {
    await_previous_kernel();
    const u64 quarter = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (quarter / 4 >= job.lines) return;
    const u32 line = quarter / 4, within = line % job.parameter_lines;
    Floats<4>& whole = job.whole_rows[u64(line - within + job.places[within]) * 4 + quarter % 4];
    if (job.is_packing) job.packed[quarter] = whole;
    else whole = job.packed[quarter];
}
