// The end of a network: each sample's loss, and the deltas of its logits.
#pragma once

#include "dense.cuh"

struct Loss {
    const Sample* samples;
    Matrix logits, deltas;
    float* losses;
    u32 is_softmax, is_cross_entropy;
    // Every class has the target `base`, and the sample's own class has `bonus` on top of it.
    float base, bonus;
};

// LANES threads of one warp take a sample of up to MOST classes, whose `logits` are in shared memory.
// The deltas also go to `outputs`, which is shared too. Both are padded to a multiple of 16.
template <int LANES, int MOST>
__device__ void sample_loss(const Loss& job, int row, const Sample& sample, float* logits, float* outputs) {
    const int classes = job.logits.columns, lane = threadIdx.x % LANES, label = sample.label;
    auto for_own_classes = [&](auto visit) {
#pragma unroll 1
        for (int first = 0; first < (MOST > LANES ? classes : 1); first += LANES) {
            if (first + lane < classes) visit(first + lane);
        }
    };
    // Each thread goes through all the classes for itself, since a sum's order is fixed. Selecting
    // in place of branching lets the loads overlap.
    auto fold = [&](float value, auto next) {
        for (int first = 0; first < (MOST > 16 ? classes : 1); first += 16) {
            repeat<16>([&](int index) {
                const float candidate = next(value, first + index);
                value = first + index < classes ? candidate : value;
            });
        }
        return value;
    };
    auto sum = [&](auto term) { return fold(0.0f, [&](float total, int index) { return total + term(index); }); };
    auto set_outputs = [&](auto value) {
        __syncwarp();
        for_own_classes([&](int index) { outputs[index] = value(index); });
        __syncwarp();
    };

    float max_logit = logits[0], total = 1.0f;
    if (job.is_softmax) {
        max_logit = fold(max_logit, [&](float most, int index) { return logits[index] > most ? logits[index] : most; });
        set_outputs([&](int index) { return exponential(logits[index] - max_logit); });
        total = sum([&](int index) { return outputs[index]; });
        set_outputs([&](int index) { return outputs[index] / total; });
    } else {
        set_outputs([&](int index) { return sigmoid(logits[index]); });
    }

    auto error = [&](int index) { return outputs[index] - job.base - (index == label ? job.bonus : 0.0f); };
    float loss, mean_error = 0.0f;
    if (!job.is_cross_entropy) {
        loss = sum([&](int index) { return error(index) * error(index); }) / 2.0f;
        mean_error = sum([&](int index) { return error(index) * outputs[index]; });
    } else if (job.is_softmax) {
        const float gaps = sum([&](int index) { return max_logit - logits[index]; });
        loss = logarithm(total) + job.bonus * (max_logit - logits[label]) + job.base * gaps;
    } else {
        loss = 0.0f;
#pragma unroll 1
        for (int index = 0; index < classes; index++) {
            const float logit = logits[index], larger = logit < 0.0f ? 1.0f - outputs[index] : outputs[index];
            loss += (logit + fabsf(logit)) / 2.0f + logarithm(1.0f / larger) - job.base * logit;
        }
        loss -= job.bonus * logits[label];
    }
    set_outputs([&](int index) {
        float output = outputs[index], delta = error(index);
        if (!job.is_cross_entropy) delta = output * (job.is_softmax ? delta - mean_error : delta * (1.0f - output));
        return sample.image == nullptr ? 0.0f : delta;
    });
    if (row >= job.logits.rows) return;
    for_own_classes([&](int index) { *job.deltas.at(row, index) = outputs[index]; });
    if (lane == 0) job.losses[row] = sample.image == nullptr ? 0.0f : loss;
}

// A block of one warp takes a sample. It needs shared memory for two rows of logits.
extern "C" __global__ void loss(const Loss job) {
    await_previous_kernel();
    float* logits = shared_memory();
    for (int index = threadIdx.x; index < job.logits.columns; index += 32) logits[index] = *job.logits.at(blockIdx.x, index);
    __syncwarp();
    sample_loss<32, 1 << 16>(job, blockIdx.x, job.samples[blockIdx.x], logits, logits + job.logits.stride);
}

// With few classes, the last layer's two passes and the loss take less time than two launches.
struct Head {
    Forward forward;
    Loss loss;
    // Without input deltas if it is the first layer.
    Backward backward;
};

// A block of 128 threads takes 8 samples of up to 16 classes.
extern "C" __global__ void __launch_bounds__(128, 1) head(const __grid_constant__ Head job) {
    constexpr int SAMPLES = 8, CLASSES = 16;
    __shared__ Floats<4> logits[SAMPLES][CLASSES / 4], deltas[SAMPLES][CLASSES / 4];
    const Backward& layer = job.backward;
    const int first = blockIdx.x * SAMPLES, rows = job.loss.logits.rows - first, own = threadIdx.x / CLASSES;
    const Sample sample = own < rows ? job.loss.samples[first + own] : Sample{};

    // For the backward pass, a thread takes one input of all the samples at a time. It loads what
    // that needs a turn ahead.
    struct Input {
        Floats<4> weights[CLASSES / 4];
        float values[SAMPLES];
    };
    const int inputs = layer.input_deltas.data == nullptr ? 0 : layer.inputs.columns;
    auto load = [&](int column) {
        Input input = {};
        if (column >= inputs) return input;
        repeat<CLASSES / 4>([&](int four) { input.weights[four] = floats_at<4>(layer.weights.at(column, 4 * four)); });
        repeat<SAMPLES>([&](int row) { input.values[row] = row < rows ? *layer.inputs.at(first + row, column) : 0.0f; });
        return input;
    };
    Input next;

    auto tile = weighted_sums<Tiling<1, 1, 2, 2, 128, 3, 0>>(job.forward, [&] { next = load(threadIdx.x); });
    logits[tile.rows.own(0)][tile.columns.own(0) / 4][tile.columns.own(0) % 4] = tile.sums.at(0, 0);
    deltas[own][threadIdx.x % CLASSES / 4][threadIdx.x % 4] = 0.0f;
    __syncthreads();
    sample_loss<CLASSES, CLASSES>(job.loss, first + own, sample, &logits[own][0][0], &deltas[own][0][0]);
    __syncthreads();

#pragma unroll 1
    for (int column = threadIdx.x; column < inputs; column += 128) {
        Input input = next;
        next = load(column + 128);
        float sums[SAMPLES] = {};
        repeat<CLASSES>([&](int k) {
            repeat<SAMPLES>([&](int row) { sums[row] = fmaf(deltas[row][k / 4][k % 4], input.weights[k / 4][k % 4], sums[row]); });
        });
        if (layer.before.drops()) {
            repeat<SAMPLES>([&](int row) { sums[row] *= layer.before.dropout_factor(first + min(row, rows - 1), column); });
        }
        repeat<SAMPLES>([&](int row) {
            const float delta = layer.before.through_activation(sums[row], input.values[row]);
            if (row < rows) *layer.input_deltas.at(first + row, column) = delta;
        });
    }
}
