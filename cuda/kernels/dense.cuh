// A dense layer, with the activation and the dropout that follow it, forwards and backwards.
#pragma once

#include "product.cuh"

enum Activation : u32 { NONE, RELU, SIGMOID, TANH };

// The layers that change a dense layer's outputs in place.
struct InPlace {
    // Without words if there is no dropout.
    Draws dropout;
    Activation activation;
    u32 dropout_threshold;
    float dropout_scale, kept_share;

    __device__ bool drops() const { return dropout.words != nullptr; }

    __device__ float dropout_factor(int row, int column) const {
        const u16* draws = reinterpret_cast<const u16*>(dropout.words + row * dropout.words_per_sample);
        return draws[column] < dropout_threshold ? 0.0f : dropout_scale;
    }

    // The delta of the activation's input, from that of its output.
    __device__ float through_activation(float delta, float output) const {
        const float y = output * kept_share, slope = activation == SIGMOID ? y * (1.0f - y) : 1.0f - y * y;
        const float smooth = flush(delta * slope), rectified = output == 0.0f ? 0.0f : delta;
        return activation == RELU ? rectified : smooth;
    }
};

// The biases are the row after the weights' last.
struct Forward {
    Matrix inputs, weights, outputs;
    InPlace after;
};

struct Backward {
    Matrix output_deltas, weights, inputs, input_deltas;
    // What has changed the inputs.
    InPlace before;
};

// It is a call, or every tile would have dozens of copies of it.
__device__ __noinline__ float activate_smoothly(Activation activation, float x) {
    if (activation == SIGMOID) return sigmoid(x);
    const float small = exponential(fabsf(x) * -2.0f);
    return (x < 0.0f ? small - 1.0f : 1.0f - small) / (1.0f + small);
}

template <class Tile> __device__ void drop_units(Tile& tile, const InPlace& layers) {
    if (!layers.drops()) return;
    tile.for_each_run(0, [&](int i, int run, int row, int column) {
        repeat<Tile::RUN>([&](int lane) { tile.sums.runs[i][run][lane] *= layers.dropout_factor(row, column + lane); });
    });
}

// inputs (samples, inputs) x weights (inputs, outputs) + biases. Any loads in start() arrive meanwhile.
template <class Tiling, class Start> __device__ auto weighted_sums(const Forward& layer, Start start) {
    Tile<Tiling, ALONG_ROW, DOWN_COLUMN> tile(blockIdx.x, layer.inputs, layer.weights);
    const Matrix biases_in_each_row = {layer.weights.at(layer.weights.rows, 0), 0};
    tile.multiply(1, layer.weights.rows, [&] { tile.load(tile.sums, biases_in_each_row), start(); }, [](int) {});
    return tile;
}

template <class Tiling> __device__ void forward(const Forward& layer) {
    auto tile = weighted_sums<Tiling>(layer, [] {});
    if (!tile.has_work) return;
    auto& sums = tile.sums;
    if (layer.after.activation == RELU) {
        tile.for_each([&](int i, int j) { sums.at(i, j) = sums.at(i, j) <= 0.0f ? 0.0f : sums.at(i, j); });
    } else if (layer.after.activation != NONE) {
        tile.for_each([&](int i, int j) { sums.at(i, j) = activate_smoothly(layer.after.activation, sums.at(i, j)); });
    }
    drop_units(tile, layer.after);
    tile.store(layer.outputs);
}

// input deltas (samples, inputs) = output deltas (samples, outputs) x transposed weights
template <class Tiling> __device__ void backward(const Backward& layer) {
    using Own = Tile<Tiling, ALONG_ROW, ALONG_ROW>;
    Own tile(blockIdx.x, layer.output_deltas, layer.weights);
    typename Own::Values inputs = {};
    // They arrive during the product, if there are registers to spare for them.
    constexpr bool LOADS_EARLY = Own::DOWN * Own::ACROSS <= 32;
    tile.multiply(1, layer.weights.columns, [&] { LOADS_EARLY ? tile.load(inputs, layer.inputs) : void(); }, [](int) {});
    if (!tile.has_work) return;
    if (!LOADS_EARLY) tile.load(inputs, layer.inputs);
    drop_units(tile, layer.before);
    tile.for_each([&](int i, int j) {
        tile.sums.at(i, j) = layer.before.through_activation(tile.sums.at(i, j), inputs.at(i, j));
    });
    tile.store(layer.input_deltas);
}
