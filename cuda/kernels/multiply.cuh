// The one matrix product behind the forward pass, the deltas and the gradients.
//
// A block computes one tile of left^T x right. Each element is one chain of fused multiply-adds in
// one thread, so the shape of a tile changes no bit, and the host picks the fastest.
#pragma once

// A thread holds DOWN x ACROSS sums. A warp is 4 x 8 threads, and a block so many warps. The
// operands come in slabs of DEPTH rows, of which STAGES fit into shared memory.
template <int DOWN, int ACROSS, int WARPS_DOWN, int WARPS_ACROSS, int DEPTH, int STAGES> struct Tile {
    static constexpr int HEIGHT = 4 * DOWN * WARPS_DOWN, WIDTH = 8 * ACROSS * WARPS_ACROSS;
    static constexpr int THREADS = 32 * WARPS_DOWN * WARPS_ACROSS;
    // A thread's sums lie in patches, whose sides are as long as one access can be.
    static constexpr int TALL = DOWN % 4 == 0 ? 4 : DOWN % 2 == 0 ? 2 : 1;
    static constexpr int WIDE = ACROSS % 4 == 0 ? 4 : ACROSS % 2 == 0 ? 2 : 1;

    struct Patch {
        Floats<WIDE> rows[TALL];
    };
    struct Sums {
        Patch patches[DOWN / TALL][ACROSS / WIDE];
    };

    Sums sums;
    // Of the tile in the product, and of this thread's first patch in the tile.
    int top, left, own_top, own_left;

    __device__ Tile(int index, int product_width) {
        int across = (product_width + WIDTH - 1) / WIDTH;
        top = index / across * HEIGHT;
        left = index % across * WIDTH;
        // Lanes that differ in bit 0 or in bit 1 alone share an address, which halves the cost of
        // a wide load from shared memory.
        int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
        own_top = warp % WARPS_DOWN * 4 * DOWN + (lane % 2 + lane / 16 * 2) * TALL;
        own_left = warp / WARPS_DOWN * 8 * ACROSS + lane / 2 % 8 * WIDE;
    }

    // Calls visit(patch, row, column) for each patch that begins inside the product.
    template <class Visit> __device__ void for_each_patch(int height, int width, Visit visit) {
#pragma unroll
        for (int i = 0; i < DOWN / TALL; i++) {
#pragma unroll
            for (int j = 0; j < ACROSS / WIDE; j++) {
                int row = top + own_top + i * 4 * TALL, column = left + own_left + j * 8 * WIDE;
                if (row < height && column < width) visit(sums.patches[i][j], row, column);
            }
        }
    }

    // Calls visit(value, row, column) for each value of a patch.
    template <class Visit> __device__ static void for_each(Patch& patch, Visit visit) {
#pragma unroll
        for (int i = 0; i < TALL; i++) {
#pragma unroll
            for (int j = 0; j < WIDE; j++) visit(patch.rows[i][j], i, j);
        }
    }

    __device__ static void store_transposed(Patch& patch, Rows to, int row, int column) {
        if (to.data == nullptr) return;
        Floats<TALL> columns[WIDE];
        for_each(patch, [&](float value, int i, int j) { columns[j][i] = value; });
#pragma unroll
        for (int j = 0; j < WIDE; j++) floats_at<TALL>(to.at(column + j, row)) = columns[j];
    }

    __device__ void add(Sums& other) {
#pragma unroll
        for (int i = 0; i < DOWN / TALL; i++) {
#pragma unroll
            for (int j = 0; j < ACROSS / WIDE; j++) {
                Patch addend = other.patches[i][j];
                for_each(sums.patches[i][j], [&](float& sum, int y, int x) { sum += addend.rows[y][x]; });
            }
        }
    }

    // Carries the sums through `chains` runs of `depth` rows, and calls end_chain(chain) after each.
    template <class End>
    __device__ void multiply(Rows lefts, Rows rights, int height, int chains, int depth, End end_chain) {
        __shared__ Floats<4> slabs[STAGES][DEPTH * (HEIGHT + WIDTH) / 4];
        Reader<HEIGHT> left_reader(lefts, top);
        Reader<WIDTH> right_reader(rights, left);
        int chains_left = chains, rows_left = depth, next_stage = 0, stage = 0;
        auto fetch = [&] {
            int rows = chains_left > 0 ? min(rows_left, DEPTH) : 0;
            float* slab = slabs[next_stage][0].lanes;
            left_reader.fetch(slab, rows);
            right_reader.fetch(slab + DEPTH * HEIGHT, rows);
            end_copy_group();
            chains_left -= rows_left <= DEPTH;
            rows_left = rows_left <= DEPTH ? depth : rows_left - DEPTH;
            next_stage = next_stage + 1 == STAGES ? 0 : next_stage + 1;
        };
#pragma unroll 1
        for (int ahead = 1; ahead < STAGES; ahead++) fetch();

        int warp = threadIdx.x / 32;
        bool has_work = top + warp % WARPS_DOWN * 4 * DOWN < height
                        && left + warp / WARPS_DOWN * 8 * ACROSS < rights.width;
#pragma unroll 1
        for (int chain = 0; chain < chains; chain++) {
#pragma unroll 1
            for (int row = 0; row < depth; row += DEPTH) {
                await_copy_groups<STAGES - 2>();
                __syncthreads();
                fetch();
                if (has_work) multiply_slab(slabs[stage][0].lanes);
                stage = stage + 1 == STAGES ? 0 : stage + 1;
            }
            if (has_work) end_chain(chain);
        }
        await_copy_groups<0>();
    }

  private:
    // One thread's share in copying an operand to shared memory, slab by slab.
    //
    // A tile may reach past the operand's last column, into the next row or the slack that ends
    // every buffer. What it finds there goes only into sums that are not stored.
    template <int COLUMNS> struct Reader {
        static constexpr int WANTED = THREADS > 8 * DEPTH ? THREADS / DEPTH : 8;
        static constexpr int PER_ROW = COLUMNS / 4 < WANTED ? COLUMNS / 4 : WANTED;
        static constexpr int ROWS_AT_ONCE = THREADS / PER_ROW;
        static_assert(DEPTH % ROWS_AT_ONCE == 0 && COLUMNS % (4 * PER_ROW) == 0);
        static_assert(COLUMNS <= SLACK);

        const int row = threadIdx.x / PER_ROW, column = threadIdx.x % PER_ROW * 4, stride;
        const float* next;

        __device__ Reader(Rows from, int first) : stride(from.stride), next(from.at(row, first + column)) {}

        // The slab's other rows become zeros, which change no sum.
        __device__ void fetch(float* slab, int rows) {
            float* to = slab + row * COLUMNS + column;
#pragma unroll
            for (int down = 0; down < DEPTH; down += ROWS_AT_ONCE) {
                const float* from = next + (long long)down * stride;
#pragma unroll
                for (int across = 0; across < COLUMNS; across += 4 * PER_ROW) {
                    copy_async(to + down * COLUMNS + across, from + across, row + down < rows);
                }
            }
            next += (long long)rows * stride;
        }
    };

    __device__ void multiply_slab(float* slab) {
        float *own_lefts = slab + own_top, *own_rights = slab + DEPTH * HEIGHT + own_left;
#pragma unroll
        for (int k = 0; k < DEPTH; k++) {
            Floats<TALL> lefts[DOWN / TALL];
            Floats<WIDE> rights[ACROSS / WIDE];
#pragma unroll
            for (int i = 0; i < DOWN / TALL; i++) {
                lefts[i] = floats_at<TALL>(own_lefts + (k * HEIGHT + i * 4 * TALL));
            }
#pragma unroll
            for (int j = 0; j < ACROSS / WIDE; j++) {
                rights[j] = floats_at<WIDE>(own_rights + (k * WIDTH + j * 8 * WIDE));
            }
#pragma unroll
            for (int i = 0; i < DOWN / TALL; i++) {
#pragma unroll
                for (int j = 0; j < ACROSS / WIDE; j++) {
                    for_each(sums.patches[i][j], [&](float& sum, int y, int x) {
                        sum = fmaf(lefts[i][y], rights[j][x], sum);
                    });
                }
            }
        }
    }
};
