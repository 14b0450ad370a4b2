// The one matrix product behind the forward pass, the deltas and the gradients.
//
// A block computes one tile of it. Each element is one chain of fused multiply-adds in one thread,
// so the shape of a tile changes no bit, and the host picks the fastest.
#pragma once

// A thread holds DOWN x ACROSS sums. A warp is 4 x 8 threads, and a block so many warps. The
// operands come in slabs that are DEPTH deep, of which STAGES lie in shared memory.
//
// With LOADERS, so many more warps do nothing but fetch the slabs. That pays where a multiprocessor
// has too few warps to hide the time that fetching takes.
template <int DOWN_, int ACROSS_, int WARPS_DOWN_, int WARPS_ACROSS_, int DEPTH_, int STAGES_, int LOADERS> struct Tiling {
    static constexpr int DOWN = DOWN_, ACROSS = ACROSS_, WARPS_DOWN = WARPS_DOWN_, WARPS_ACROSS = WARPS_ACROSS_;
    static constexpr int DEPTH = DEPTH_, STAGES = STAGES_;
    // The first threads of a block multiply, and the last ones fetch.
    static constexpr int MULTIPLYING = 32 * WARPS_DOWN * WARPS_ACROSS, THREADS = MULTIPLYING + 32 * LOADERS;
    static constexpr int FETCHING = LOADERS > 0 ? 32 * LOADERS : THREADS;

    __device__ static bool multiplies() { return LOADERS == 0 || threadIdx.x < MULTIPLYING; }
    __device__ static bool fetches() { return LOADERS == 0 || threadIdx.x >= MULTIPLYING; }
};

// Whether a chain goes along a row of an operand, or down a column. Both ways are read as they lie,
// so nothing is ever transposed.
enum Chain { ALONG_ROW, DOWN_COLUMN };

// One side of a tile, and the operand that belongs to it. A thread has COUNT of its SIZE places.
template <class Tiling, Chain CHAIN, int COUNT, int LANES, int WARPS> struct Side {
    static constexpr int SIZE = COUNT * LANES * WARPS;
    // So many of a thread's places are neighbours, and are read together.
    static constexpr int RUN = CHAIN == ALONG_ROW ? 1 : COUNT % 4 == 0 ? 4 : COUNT % 2 == 0 ? 2 : 1;
    // Of a slab. The padding puts neighbouring rows into different banks.
    static constexpr int ROWS = CHAIN == ALONG_ROW ? SIZE : Tiling::DEPTH;
    static constexpr int COLUMNS = CHAIN == ALONG_ROW ? Tiling::DEPTH : SIZE;
    static constexpr int STRIDE = CHAIN == ALONG_ROW ? COLUMNS + 4 : COLUMNS, FLOATS = ROWS * STRIDE;

    // So many threads fetch one row of a slab together: the largest power of two that fits evenly.
    static constexpr int PER_ROW = COLUMNS / 4 & -(COLUMNS / 4), ROWS_AT_ONCE = Tiling::FETCHING / PER_ROW;
    static_assert(ROWS % ROWS_AT_ONCE == 0);

    // The first place of the tile in the product, and of this warp and this thread in the tile.
    const int first, warps_first, own_first;
    // What this thread fetches first: where in a slab, where in the operand, and from which address.
    const int row, column, top, left;
    const Matrix operand;
    const float* const source;

    __device__ Side(const Matrix& operand, int tile, int warp, int lane)
        : first(tile * SIZE), warps_first(warp * COUNT * LANES), own_first(warps_first + lane * RUN),
          row(threadIdx.x % Tiling::FETCHING / PER_ROW), column(threadIdx.x % PER_ROW * 4),
          top(row + (CHAIN == ALONG_ROW ? first : 0)), left(column + (CHAIN == ALONG_ROW ? 0 : first)),
          operand(operand), source(operand.at(top, left)) {}

    __device__ int own(int index) const { return own_first + index / RUN * LANES * RUN + index % RUN; }
    __device__ int place(int index) const { return first + own(index); }

    // Copies this thread's share of the depths from `begin` up to `end`. The rest of the slab
    // becomes zeros, which change no sum.
    __device__ void fetch(float* slab, int begin, int end) const {
        const int rows = (CHAIN == ALONG_ROW ? operand.rows : end - begin) - top;
        const int columns = (CHAIN == ALONG_ROW ? end - begin : operand.columns) - left;
        const float* from = source + u64(u32(begin)) * (CHAIN == ALONG_ROW ? 1 : u32(operand.stride));
        repeat<ROWS / ROWS_AT_ONCE>([&](int down) {
            repeat<COLUMNS / 4 / PER_ROW>([&](int across) {
                const int y = down * ROWS_AT_ONCE, x = across * PER_ROW * 4;
                copy_async(slab + (row + y) * STRIDE + column + x, from + u64(y) * u32(operand.stride) + x, y < rows && x < columns);
            });
        });
    }

    // This thread's values at four depths.
    __device__ void read(float* slab, int depth, float (&values)[4][COUNT]) const {
        repeat<COUNT / RUN>([&](int run) {
            if constexpr (CHAIN == ALONG_ROW) {
                Floats<4> four = floats_at<4>(slab + own(run) * STRIDE + depth);
                repeat<4>([&](int k) { values[k][run] = four[k]; });
            } else {
                repeat<4>([&](int k) {
                    Floats<RUN> some = floats_at<RUN>(slab + (depth + k) * STRIDE + own(run * RUN));
                    repeat<RUN>([&](int lane) { values[k][run * RUN + lane] = some[lane]; });
                });
            }
        });
    }
};

template <class Tiling, Chain LEFT, Chain RIGHT> struct Tile {
    static constexpr int DOWN = Tiling::DOWN, ACROSS = Tiling::ACROSS, DEPTH = Tiling::DEPTH, STAGES = Tiling::STAGES;
    using Rows = Side<Tiling, LEFT, DOWN, 4, Tiling::WARPS_DOWN>;
    using Columns = Side<Tiling, RIGHT, ACROSS, 8, Tiling::WARPS_ACROSS>;
    static constexpr int RUN = Columns::RUN, RUNS = ACROSS / RUN;
    using Run = Floats<RUN>;

    // One value for each of a thread's places.
    struct Values {
        Run runs[DOWN][RUNS];

        __device__ float& at(int i, int j) { return runs[i][j / RUN][j % RUN]; }
    };

    const int height, width;
    const Rows rows;
    const Columns columns;
    // Whether this warp has any part of the product.
    const bool has_work = Tiling::multiplies() && rows.first + rows.warps_first < height && columns.first + columns.warps_first < width;
    Values sums = {};

    // Lanes that differ in bit 0 or in bit 1 alone share an address, which halves the cost of a wide
    // load from shared memory.
    __device__ Tile(u32 index, const Matrix& left, const Matrix& right)
        : height(LEFT == ALONG_ROW ? left.rows : left.columns), width(RIGHT == ALONG_ROW ? right.rows : right.columns),
          rows(left, index / tiles_across(), threadIdx.x / 32 % Tiling::WARPS_DOWN, threadIdx.x % 2 + threadIdx.x / 16 % 2 * 2),
          columns(right, index % tiles_across(), threadIdx.x / 32 / Tiling::WARPS_DOWN, threadIdx.x / 2 % 8) {}

    // Calls visit(i, j) for each of a thread's places.
    template <class Visit> __device__ static void for_each(Visit visit) {
        repeat<DOWN>([&](int i) { repeat<ACROSS>([&](int j) { visit(i, j); }); });
    }

    // Calls visit(i, run, row, column) for each run that begins inside the product, in so many of a
    // thread's rows. `i` counts from the first of those.
    template <int COUNT = DOWN, class Visit> __device__ void for_each_run(int first, Visit visit) const {
        repeat<COUNT>([&](int i) {
            repeat<RUNS>([&](int run) {
                const int row = rows.place(first + i), column = columns.place(run * RUN);
                if (has_work && row < height && column < width) visit(i, run, row, column);
            });
        });
    }

    __device__ void load(Values& values, const Matrix& from) const {
        for_each_run(0, [&](int i, int run, int row, int column) { values.runs[i][run] = floats_at<RUN>(from.at(row, column)); });
    }

    __device__ void store(const Matrix& to) const {
        for_each_run(0, [&](int i, int run, int row, int column) { floats_at<RUN>(to.at(row, column)) = sums.runs[i][run]; });
    }

    // Carries the sums through `chains` stretches that are `depth` deep. It calls start() once the
    // kernel before has ended, and end_chain(chain) after each stretch.
    template <class Start, class End> __device__ void multiply(int chains, int depth, Start start, End end_chain) {
        constexpr int SLAB = Rows::FLOATS + Columns::FLOATS;
        int begin = 0, chain_end = depth, next_stage = 0, stage = 0;
        auto fetch = [&] {
            const int end = min(begin + DEPTH, chain_end);
            if (begin < chains * depth) {
                float* slab = shared_memory() + next_stage * SLAB;
                rows.fetch(slab, begin, end);
                columns.fetch(slab + Rows::FLOATS, begin, end);
            }
            end_copy_group();
            begin = end, chain_end += end == chain_end ? depth : 0;
            next_stage = next_stage + 1 == STAGES ? 0 : next_stage + 1;
        };
        // With the wait inside the loop, the compiler does all that it can before it.
#pragma unroll 1
        for (int ahead = 1; ahead < STAGES; ahead++) {
            await_previous_kernel();
            if (Tiling::fetches()) fetch();
        }
        start();
#pragma unroll 1
        for (int chain = 0; chain < chains; chain++) {
#pragma unroll 1
            for (int done = 0; done < depth; done += DEPTH) {
                await_copy_groups<STAGES - 2>();
                __syncthreads();
                if (Tiling::fetches()) fetch();
                if (has_work) multiply_slab(shared_memory() + stage * SLAB, min(depth - done, DEPTH));
                stage = stage + 1 == STAGES ? 0 : stage + 1;
            }
            if (has_work) end_chain(chain);
        }
    }

  private:
    __device__ u32 tiles_across() const { return u32(width + Columns::SIZE - 1) / Columns::SIZE; }

    __device__ void multiply_slab(float* slab, int depth) {
        // Long enough to hide the loads' latency, and short enough for the instruction cache.
        constexpr int UNROLLED = DOWN * ACROSS > 16 ? 16 : DEPTH < 64 ? DEPTH : DOWN * ACROSS > 4 ? 32 : 64;
#pragma unroll 1
        for (int first = 0; first < depth; first += UNROLLED) {
            repeat<UNROLLED / 4>([&](int four) {
                float lefts[4][DOWN], rights[4][ACROSS];
                rows.read(slab, first + 4 * four, lefts);
                columns.read(slab + Rows::FLOATS, first + 4 * four, rights);
                repeat<4>([&](int k) {
                    for_each([&](int i, int j) { sums.at(i, j) = fmaf(lefts[k][i], rights[k][j], sums.at(i, j)); });
                });
            });
        }
    }
};
