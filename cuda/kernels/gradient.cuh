// The gradient of several layers, summed along the tree, and the optimizer's step with it.
#pragma once

#include "product.cuh"

// Of the tree over the most shards that a recipe can have.
constexpr int LEVELS = 10;
constexpr int PARTS = 8;

struct Update {
    float per_sample, decay, shrink, rate, betas[2], one_minus_betas[2], bias_correction, epsilon;
};

// A layer's weights, or its biases, whose inputs are ones.
struct Part {
    Matrix inputs, deltas;
    // The parameters, or else where the gradient goes.
    Matrix values;
};

struct Gradient {
    // For each part, the block after its last.
    u32 ends[PARTS];
    Part parts[PARTS];
    // Null if the gradient is only written.
    const Update* update;
    // Becomes 1 if a parameter is not finite.
    float* has_diverged;
    // From a parameter to its first moment, and on to its second.
    u64 moment_stride;
    int moments, shards, shard_rows, padding;
};

template <int MOMENTS>
__device__ inline float descend(const Update& update, float old, float sum, float& first, float& second) {
    float direction = sum * update.per_sample + old * update.decay;
    if (MOMENTS == 1) {
        direction = first = flush(first * update.betas[0] + direction);
    } else if (MOMENTS == 2) {
        first = flush(first * update.betas[0] + direction * update.one_minus_betas[0]);
        second = flush(second * update.betas[1] + direction * direction * update.one_minus_betas[1]);
        // Zeros are common, and would send the root and the division down their slow paths.
        const float root = sqrtf(second == 0.0f ? 1.0f : second);
        const float divisor = (second == 0.0f ? 0.0f : root) * update.bias_correction + update.epsilon;
        const bool is_zero = first == 0.0f && divisor > 0.0f;
        const float quotient = (is_zero ? 1.0f : first) / divisor;
        direction = is_zero ? 0.0f : quotient;
    }
    return flush(old * update.shrink - direction * update.rate);
}

// The parameters and the moments of some of a thread's rows. They are all loaded before any is
// stored, so that the loads overlap.
template <class Tile> struct Stored {
    static constexpr int ROWS = Tile::DOWN * Tile::ACROSS <= 20 ? Tile::DOWN : Tile::DOWN % 4 == 0 ? 16 / Tile::ACROSS : 5;
    static_assert(Tile::DOWN % ROWS == 0);

    typename Tile::Run runs[3][ROWS][Tile::RUNS] = {};

    template <class Visit> __device__ void for_each(const Tile& tile, int first, const Gradient& job, const Matrix& values, Visit visit) {
        tile.template for_each_run<ROWS>(first, [&](int i, int run, int row, int column) {
            repeat<3>([&](int kind) {
                if (kind <= job.moments) visit(runs[kind][i][run], floats_at<Tile::RUN>(values.at(row, column) + kind * job.moment_stride));
            });
        });
    }

    // With the first rows of the tile's sums.
    template <int MOMENTS> __device__ bool update(Tile& tile, int first, const Update& update) {
        bool is_finite = true;
        tile.template for_each_run<ROWS>(first, [&](int i, int run, int, int) {
            repeat<Tile::RUN>([&](int lane) {
                auto own = [&](int kind) -> float& { return runs[kind][i][run][lane]; };
                own(0) = descend<MOMENTS>(update, own(0), tile.sums.runs[i][run][lane], own(1), own(2));
                is_finite &= fabsf(own(0)) <= 3.40282347e38f;
            });
        });
        return is_finite;
    }
};

// gradient (inputs, outputs) = transposed inputs x output deltas
template <class Tiling> __device__ void gradient(const Gradient& job) {
    using Own = Tile<Tiling, DOWN_COLUMN, DOWN_COLUMN>;
    u32 index = 0, first_block = 0;
    repeat<PARTS - 1>([&](int part) {
        if (blockIdx.x >= job.ends[part]) index = part + 1, first_block = job.ends[part];
    });
    const Part part = job.parts[index];
    const Update update = job.update == nullptr ? Update{} : *job.update;
    Own tile(blockIdx.x - first_block, part.inputs, part.deltas);
    Stored<Own> stored;
    auto load = [&](int first) { stored.for_each(tile, first, job, part.values, [](auto& own, auto& far) { own = far; }); };
    // They arrive during the product, if there are registers to spare for them.
    constexpr bool LOADS_EARLY = Own::DOWN * Own::ACROSS <= 8;

    // At each level of the tree, the sum that waits for its right sibling. The lowest level is the
    // busiest, and stays in registers.
    typename Own::Values lowest = {}, higher[LEVELS - 1];
    auto add = [&](typename Own::Values left) { tile.for_each([&](int i, int j) { tile.sums.at(i, j) += left.at(i, j); }); };
    auto end_shard = [&](int shard) {
        const bool is_last = shard + 1 == job.shards;
        if (shard % 2 == 0) {
            lowest = tile.sums;
        } else {
            add(lowest);
            int level = 0;
#pragma unroll 1
            for (; shard >> level & 2; level++) add(higher[level]);
            if (!is_last) higher[level] = tile.sums;
        }
        if (!is_last) tile.sums = {};
    };
    tile.multiply(job.shards, job.shard_rows, [&] { LOADS_EARLY && job.update != nullptr ? load(0) : void(); }, end_shard);
    if (!tile.has_work) return;
    if (job.update == nullptr) return tile.store(part.values);

#pragma unroll 1
    for (int first = 0; first < Own::DOWN; first += stored.ROWS) {
        if (!LOADS_EARLY) load(first);
        const bool is_finite = job.moments == 0   ? stored.template update<0>(tile, first, update)
                               : job.moments == 1 ? stored.template update<1>(tile, first, update)
                                                  : stored.template update<2>(tile, first, update);
        if (!is_finite) *job.has_diverged = 1.0f;
        stored.for_each(tile, first, job, part.values, [](auto& own, auto& far) { far = own; });
        // Moving the next rows up lets one copy of this code serve them all.
        repeat<Own::DOWN - Stored<Own>::ROWS>([&](int i) {
            repeat<Own::RUNS>([&](int run) { tile.sums.runs[i][run] = tile.sums.runs[i + Stored<Own>::ROWS][run]; });
        });
    }
}
