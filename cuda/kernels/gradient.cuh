// The gradient of several layers, summed along the tree, and the optimizer's step with it.
#pragma once

// The tree over the most shards that a recipe can have.
constexpr int LEVELS = 10;
constexpr int PARTS = 16;

struct Update {
    u32 moments;
    float per_sample, decay, shrink, rate, keep[2], take[2], unbias, epsilon;
};

// A layer's weights, or its biases, whose inputs are ones.
struct Part {
    // (samples, height) and (samples, outputs)
    Rows inputs, deltas;
    // The parameters, or else where the gradient goes.
    Matrix values;
    int height;
    // The block after its last.
    int end;
};

struct Gradient {
    Part parts[PARTS];
    // Null if the gradient is only written.
    const Update* update;
    // Becomes 1 if a parameter is not finite.
    float* has_diverged;
    // From a parameter to its first moment, and on to its second.
    u64 moment_stride;
    int shards, shard_rows;
};

template <int MOMENTS>
__device__ inline float descend(const Update& update, float old, float sum, float& first, float& second) {
    float direction = sum * update.per_sample + old * update.decay;
    if (MOMENTS == 1) {
        direction = first = flush(first * update.keep[0] + direction);
    } else if (MOMENTS == 2) {
        first = flush(first * update.keep[0] + direction * update.take[0]);
        second = flush(second * update.keep[1] + direction * direction * update.take[1]);
        // Zeros are common, and would send the root and the division down their slow paths.
        float root = sqrtf(second == 0.0f ? 1.0f : second);
        float divisor = (second == 0.0f ? 0.0f : root) * update.unbias + update.epsilon;
        float quotient = (first == 0.0f ? 1.0f : first) / divisor;
        direction = first == 0.0f && divisor == divisor ? 0.0f : quotient;
    }
    return flush(old * update.shrink - direction * update.rate);
}

template <int MOMENTS, class Tile>
__device__ void apply_update(Tile& tile, const Gradient& gradient, const Part& part, const Update& update) {
    using Patch = typename Tile::Patch;
    constexpr int TALL = Tile::TALL, WIDE = Tile::WIDE;
    bool is_finite = true;
    tile.for_each_patch(part.height, part.deltas.width, [&](Patch& sums, int row, int column) {
        auto for_each_row = [&](Patch(&state)[3], auto visit) {
#pragma unroll
            for (int i = 0; i < TALL; i++) {
#pragma unroll
                for (int kind = 0; kind <= MOMENTS; kind++) {
                    float* place = part.values.straight.at(row + i, column) + kind * gradient.moment_stride;
                    if (row + i < part.height) visit(state[kind].rows[i], floats_at<WIDE>(place));
                }
            }
        };
        // The parameters and the moments. All loads come before any store, so that they overlap.
        Patch state[3] = {};
        for_each_row(state, [](Floats<WIDE>& own, Floats<WIDE>& stored) { own = stored; });
        Tile::for_each(state[0], [&](float& value, int i, int j) {
            float sum = row + i < part.height ? sums.rows[i][j] : 0.0f;
            value = descend<MOMENTS>(update, value, sum, state[1].rows[i][j], state[2].rows[i][j]);
            is_finite &= fabsf(value) <= 3.40282347e38f;
        });
        for_each_row(state, [](Floats<WIDE>& own, Floats<WIDE>& stored) { stored = own; });
        Tile::store_transposed(state[0], part.values.transposed, row, column);
    });
    if (!is_finite) *gradient.has_diverged = 1.0f;
}

template <class Tile> __device__ void run(const Gradient& gradient) {
    int index = 0, first_block = 0;
    while (int(blockIdx.x) >= gradient.parts[index].end) first_block = gradient.parts[index++].end;
    const Part& part = gradient.parts[index];
    const int width = part.deltas.width;
    const Update update = gradient.update == nullptr ? Update{} : *gradient.update;

    Tile tile(blockIdx.x - first_block, width);
    tile.sums = {};
    // The finished left sibling at each level of the tree.
    typename Tile::Sums waiting[LEVELS];
    auto end_shard = [&](int shard) {
        int level = 0;
#pragma unroll 1
        for (; shard >> level & 1; level++) tile.add(waiting[level]);
        if (shard + 1 < gradient.shards) {
            waiting[level] = tile.sums;
            tile.sums = {};
        }
        // A large state is not in the cache, and has one shard's time to get there.
        if (shard + 2 == gradient.shards && gradient.update != nullptr) {
            tile.for_each_patch(part.height, width, [&](auto&, int row, int column) {
                row = min(row + int(threadIdx.x / 2 % Tile::TALL), part.height - 1);
                for (u32 kind = 0; kind <= update.moments; kind++) {
                    prefetch(part.values.straight.at(row, column) + kind * gradient.moment_stride);
                }
            });
        }
    };
    tile.multiply(part.inputs, part.deltas, part.height, gradient.shards, gradient.shard_rows, end_shard);

    if (gradient.update == nullptr) {
        tile.for_each_patch(part.height, width, [&](auto& sums, int row, int column) {
#pragma unroll
            for (int i = 0; i < Tile::TALL; i++) {
                if (row + i < part.height) {
                    floats_at<Tile::WIDE>(part.values.straight.at(row + i, column)) = sums.rows[i];
                }
            }
        });
    } else if (update.moments == 0) {
        apply_update<0>(tile, gradient, part, update);
    } else if (update.moments == 1) {
        apply_update<1>(tile, gradient, part, update);
    } else {
        apply_update<2>(tile, gradient, part, update);
    }
}
