// A sample's loss and its derivative by the logits. One warp takes one sample.
#pragma once

constexpr int CLASSES = 4096;

struct Loss {
    const Sample* samples;
    Rows logits;
    Matrix deltas;
    float* losses;
    int classes;
    u32 is_softmax, is_cross_entropy;
    float on_each, on_label;
    u32 padding;
};

// ln x for a finite x >= 1.
__device__ inline float logarithm(double x) {
    u64 bits = __double_as_longlong(x);
    long long doublings = (long long)(bits >> 52) - 1023;
    double rest = __longlong_as_double(bits - (u64(doublings) << 52));
    double ratio = (rest - 1.0) / (rest + 1.0), series = 0.0;
#pragma unroll
    for (int odd = 15; odd > 0; odd -= 2) series = series * (ratio * ratio) + 2.0 / odd;
    return float(double(doublings) * 0.6931471805599453 + ratio * series);
}

extern "C" __global__ void loss(const Loss job) {
    __shared__ float shared[CLASSES];
    const int row = blockIdx.x, classes = job.classes;
    const Sample sample = job.samples[row];
    const float* scores = job.logits.at(row, 0);
    auto for_own_classes = [&](auto visit) {
        for (int index = threadIdx.x; index < classes; index += 32) visit(index);
    };
    // Each thread takes every sum for itself, since a sum's order is fixed.
    auto sum = [&](auto term) {
        float total = 0.0f;
        for (int index = 0; index < classes; index++) total += term(index);
        return total;
    };
    auto replace = [&](auto value) {
        __syncthreads();
        for_own_classes([&](int index) { shared[index] = value(index); });
        __syncthreads();
    };

    replace([&](int index) { return scores[index]; });
    const float right_score = shared[sample.label];
    float top = shared[0], total = 1.0f, all_gaps = 0.0f;
    if (job.is_softmax) {
        for (int index = 1; index < classes; index++) top = shared[index] > top ? shared[index] : top;
        all_gaps = sum([&](int index) { return top - shared[index]; });
        replace([&](int index) { return exponential(shared[index] - top); });
        total = sum([&](int index) { return shared[index]; });
        replace([&](int index) { return shared[index] / total; });
    } else {
        replace([&](int index) { return sigmoid(shared[index]); });
    }

    auto error = [&](int index) {
        return shared[index] - job.on_each - (index == int(sample.label) ? job.on_label : 0.0f);
    };
    const bool needs_mean = job.is_softmax && !job.is_cross_entropy;
    const float mean_error = needs_mean ? sum([&](int index) { return error(index) * shared[index]; }) : 0.0f;
    for_own_classes([&](int index) {
        float output = shared[index], delta = error(index);
        if (!job.is_cross_entropy) delta = output * (job.is_softmax ? delta - mean_error : delta * (1.0f - output));
        if (sample.image == nullptr) delta = 0.0f;
        *job.deltas.straight.at(row, index) = *job.deltas.transposed.at(index, row) = delta;
    });

    if (threadIdx.x != 0) return;
    float loss;
    if (!job.is_cross_entropy) {
        loss = sum([&](int index) { return error(index) * error(index); }) / 2.0f;
    } else if (job.is_softmax) {
        loss = logarithm(total) + job.on_label * (top - right_score) + job.on_each * all_gaps;
    } else {
        loss = sum([&](int index) {
            float score = scores[index], larger = score < 0.0f ? 1.0f - shared[index] : shared[index];
            return (score + fabsf(score)) / 2.0f + logarithm(1.0 / larger) - job.on_each * score;
        }) - job.on_label * right_score;
    }
    job.losses[row] = sample.image == nullptr ? 0.0f : loss;
}
