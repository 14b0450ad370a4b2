// From images to a network's inputs: the random numbers, and the distortion that they decide.
#pragma once

struct Draw {
    const Sample* samples;
    Draws draws;
    u64 count, seed, purpose;
};

// A thread writes 16 words of one sample's stream: a block of ChaCha with 8 rounds.
extern "C" __global__ void draw(const Draw job) {
    await_previous_kernel();
    const u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x, blocks = job.draws.words_per_sample / 16;
    if (index >= job.count * blocks) return;
    const Sample sample = job.samples[index / blocks];
    const u32 first[16] = {
        0x61707865, 0x3320646e, 0x79622d32, 0x6b206574,
        u32(job.seed), u32(job.seed >> 32), u32(job.purpose), 0,
        sample.epoch, 0, u32(sample.number), u32(sample.number >> 32),
        u32(index % blocks), 0, 0, 0,
    };
    u32 words[16];
#pragma unroll
    for (int word = 0; word < 16; word++) words[word] = first[word];
    auto mix = [&](int sum, int addend, int turned, int bits) {
        u32 value = words[turned] ^ (words[sum] += words[addend]);
        words[turned] = value << bits | value >> (32 - bits);
    };
#pragma unroll
    for (int round = 0; round < 8; round++) {
#pragma unroll
        for (int a = 0; a < 4; a++) {
            // Rounds take columns and diagonals in turn.
            int slant = round % 2;
            int b = 4 + (a + slant) % 4, c = 8 + (a + 2 * slant) % 4, d = 12 + (a + 3 * slant) % 4;
            mix(a, b, d, 16), mix(c, d, b, 12), mix(a, b, d, 8), mix(c, d, b, 7);
        }
    }
#pragma unroll
    for (int word = 0; word < 16; word++) job.draws.words[index * 16 + word] = words[word] + first[word];
}

struct Inputs {
    const Sample* samples;
    Matrix inputs;
    // Without words if nothing is distorted.
    Draws draws;
    // (rows of noise, height) and (columns of noise, width)
    Matrix row_weights, column_weights;
    // Room for each sample's (rows of noise, width), on both axes.
    Floats<2>* noise;
    int height, width, channels;
    float pixel_scale, pixel_offset, rotation_radians, scale, stretch, slant, shift, elastic_alpha;
    u32 padding;
};

// The bits of the processor's `sincosf`, for an angle of at most half a turn either way: the same
// two polynomials, on the distance to the nearest quarter turn.
__device__ inline void sine_and_cosine(float angle, float& sine, float& cosine) {
    const float size = fabsf(angle);
    const int quarters = (size > 0x1.921fb4p-1f) + (size > 0x1.2d97c6p+1f);
    const double x = size - quarters * 1.5707963267948966, x2 = x * x, x3 = x2 * x, x4 = x2 * x2;
    const float odd = x + x3 * (-0x15555554cbac77p-55 + x2 * 0x111110896efbb2p-59)
                      + x3 * x4 * (-0x1a00f9e2cae774p-65 + x2 * 0x16cd878c3b46a7p-71);
    const float even = 1.0 + x2 * -0x1ffffffd0c5e81p-54 + x4 * 0x155553e1053a42p-57
                       + x4 * x2 * (-0x16c087e80f1e27p-62 + x2 * 0x199342e0ee5069p-68);
    sine = size < 0x1p-12f ? size : quarters == 0 ? odd : quarters == 1 ? even : -odd;
    cosine = size < 0x1p-12f ? 1.0f : quarters == 0 ? even : quarters == 1 ? -odd : -even;
    if (angle < 0.0f) sine = -sine;
}

__device__ inline void distort(const Inputs& job, const u8* image, float* inputs) {
    const int height = job.height, width = job.width, channels = job.channels;
    const u32* words = job.draws.words + blockIdx.x * job.draws.words_per_sample;
    auto symmetric = [&](int word, float bound) { return (float(words[word] >> 8) / (1 << 23) - 1.0f) * bound; };

    Floats<2>* noise = job.noise + u64(blockIdx.x) * job.row_weights.rows * width;
    for (int place = threadIdx.x; place < job.row_weights.rows * width; place += blockDim.x) {
        Floats<2> sums = {};
        for (int point = 0; point < job.column_weights.rows; point++) {
            float weight = *job.column_weights.at(point, place % width);
            int word = 2 * (place / width * job.column_weights.rows + point);
            sums[0] += weight * symmetric(word, job.elastic_alpha);
            sums[1] += weight * symmetric(word + 1, job.elastic_alpha);
        }
        noise[place] = sums;
    }
    __syncthreads();

    const int word = 2 * job.row_weights.rows * job.column_weights.rows;
    float sine, cosine;
    sine_and_cosine(symmetric(word, job.rotation_radians), sine, cosine);
    const float zoom = 1.0f + symmetric(word + 1, job.scale);
    sine /= zoom, cosine /= zoom;
    const float shift_x = symmetric(word + 2, job.shift), shift_y = symmetric(word + 3, job.shift);
    const float widening = 1.0f + symmetric(word + 4, job.stretch), slant = symmetric(word + 5, job.slant);
    const float by_right[] = {cosine / widening, -sine / widening};
    const float by_down[] = {sine + cosine * slant, cosine - sine * slant};
    const float centre_x = float(width - 1) / 2.0f, centre_y = float(height - 1) / 2.0f;
    auto clamp = [](float value, float most) { return value > 0.0f ? (value < most ? value : most) : 0.0f; };
    auto blend = [](float from, float to, float fraction) { return from + (to - from) * fraction; };

    for (int pixel = threadIdx.x; pixel < height * width; pixel += blockDim.x) {
        const int row = pixel / width, column = pixel % width;
        const float down = float(row) - centre_y - shift_y;
        // The processor adds a lane's number to its line's place.
        const float right = float(column % 16) + (float(column / 16 * 16) - centre_x - shift_x);
        // In an image with a blank border of one pixel.
        float x = right * by_right[0] + (by_down[0] * down + centre_x + 1.0f);
        float y = right * by_right[1] + (by_down[1] * down + centre_y + 1.0f);
        for (int point = 0; point < job.row_weights.rows; point++) {
            Floats<2> moves = noise[point * width + column];
            float weight = *job.row_weights.at(point, row);
            x += moves[0] * weight, y += moves[1] * weight;
        }
        x = clamp(x, width + 1), y = clamp(y, height + 1);
        const float left = floorf(x), top = floorf(y);
        for (int channel = 0; channel < channels; channel++) {
            auto at = [&](int below, int beside) {
                u32 source_row = int(top) + below - 1, source_column = int(left) + beside - 1;
                bool is_inside = source_row < u32(height) && source_column < u32(width);
                return is_inside ? float(image[(source_row * width + source_column) * channels + channel]) : 0.0f;
            };
            float value = blend(blend(at(0, 0), at(0, 1), x - left), blend(at(1, 0), at(1, 1), x - left), y - top);
            inputs[pixel * channels + channel] = value * job.pixel_scale + job.pixel_offset;
        }
    }
}

// One block takes one sample.
extern "C" __global__ void inputs(const Inputs job) {
    const u8* image = job.samples[blockIdx.x].image;
    float* inputs = job.inputs.at(blockIdx.x, 0);
    if (image != nullptr && job.draws.words != nullptr) return await_previous_kernel(), distort(job, image, inputs);
    // A thread loads several pixels before it stores any, so that the loads overlap.
    constexpr int TOGETHER = 16;
    for (int first = 0; first < job.inputs.columns; first += TOGETHER * blockDim.x) {
        auto index = [&](int turn) -> int { return first + turn * blockDim.x + threadIdx.x; };
        u8 pixels[TOGETHER];
        repeat<TOGETHER>([&](int turn) { pixels[turn] = image != nullptr && index(turn) < job.inputs.columns ? image[index(turn)] : 0; });
        await_previous_kernel();
        repeat<TOGETHER>([&](int turn) {
            if (index(turn) < job.inputs.columns) inputs[index(turn)] = float(pixels[turn]) * job.pixel_scale + job.pixel_offset;
        });
    }
}
