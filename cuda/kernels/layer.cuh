// One layer, forwards or backwards.
#pragma once

enum Activation : u32 { LINEAR, RELU, SIGMOID, TANH };

struct Layer {
    // (depth, samples) and (depth, outputs)
    Rows inputs, weights;
    Matrix outputs;
    // Only forwards.
    float* biases;
    // Only backwards: the activations that the outputs belong to, with the outputs' stride.
    float* activations;
    // Without words if there is no dropout.
    Draws dropout;
    int depth;
    Activation activation;
    u32 dropout_threshold;
    float dropout_factor, kept;
    u32 padding;
};

__device__ __noinline__ float activate_smoothly(Activation activation, float x) {
    if (activation == SIGMOID) return sigmoid(x);
    float small = exponential(fabsf(x) * -2.0f);
    return (x < 0.0f ? small - 1.0f : 1.0f - small) / (1.0f + small);
}

template <class Tile> __device__ void run(const Layer& layer) {
    using Patch = typename Tile::Patch;
    constexpr int TALL = Tile::TALL, WIDE = Tile::WIDE;
    const int samples = layer.inputs.width, width = layer.weights.width;
    const Rows outputs = layer.outputs.straight;

    Tile tile(blockIdx.x, width);
    tile.sums = {};
    if (layer.biases != nullptr) {
        tile.for_each_patch(samples, width, [&](Patch& patch, int, int column) {
            Floats<WIDE> biases = floats_at<WIDE>(layer.biases + column);
            Tile::for_each(patch, [&](float& sum, int, int j) { sum = biases[j]; });
        });
    }
    tile.multiply(layer.inputs, layer.weights, samples, 1, layer.depth, [](int) {});

    auto for_each_value = [&](auto visit) {
        tile.for_each_patch(samples, width, [&](Patch& patch, int, int) {
            Tile::for_each(patch, [&](float& value, int, int) { visit(value); });
        });
    };
    if (layer.biases != nullptr && layer.activation == RELU) {
        for_each_value([](float& value) { value = value <= 0.0f ? 0.0f : value; });
    } else if (layer.biases != nullptr && layer.activation != LINEAR) {
        for_each_value([&](float& value) { value = activate_smoothly(layer.activation, value); });
    }
    if (layer.dropout.words != nullptr) {
        tile.for_each_patch(samples, width, [&](Patch& patch, int row, int column) {
            Tile::for_each(patch, [&](float& value, int i, int j) {
                const u32* words = layer.dropout.words + (row + i) * layer.dropout.words_per_sample;
                u16 draw = reinterpret_cast<const u16*>(words)[column + j];
                value *= draw < layer.dropout_threshold ? 0.0f : layer.dropout_factor;
            });
        });
    }
    if (layer.activations != nullptr) {
        const Rows activations = {layer.activations, outputs.stride, width};
        tile.for_each_patch(samples, width, [&](Patch& patch, int row, int column) {
            Patch results;
#pragma unroll
            for (int i = 0; i < TALL; i++) results.rows[i] = floats_at<WIDE>(activations.at(row + i, column));
            Tile::for_each(patch, [&](float& delta, int i, int j) {
                float result = results.rows[i][j], y = result * layer.kept;
                float slope = layer.activation == SIGMOID ? y * (1.0f - y) : 1.0f - y * y;
                delta = layer.activation == RELU ? (result == 0.0f ? 0.0f : delta) : flush(delta * slope);
            });
        });
    }
    tile.for_each_patch(samples, width, [&](Patch& patch, int row, int column) {
#pragma unroll
        for (int i = 0; i < TALL; i++) floats_at<WIDE>(outputs.at(row + i, column)) = patch.rows[i];
        Tile::store_transposed(patch, layer.outputs.transposed, row, column);
    });
}
