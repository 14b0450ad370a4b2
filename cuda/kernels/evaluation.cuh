// Counts the samples whose highest logit is that of their label.
#pragma once

struct Count {
    const Sample* samples;
    Matrix logits;
    u32* correct;
};

// A thread takes one sample. A tie goes to the first class.
extern "C" __global__ void count(const Count job) {
    await_previous_kernel();
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= job.logits.rows) return;
    const float* logits = job.logits.at(row, 0);
    u32 best = 0;
    for (int index = 1; index < job.logits.columns; index++) best = logits[index] > logits[best] ? index : best;
    if (best == job.samples[row].label) atomicAdd(job.correct, 1);
}
