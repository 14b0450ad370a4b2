// Every kernel. After a change, `cuda/compile.py` rewrites the PTX that the binary carries.
#include <machine.cuh>

#include "basics.cuh"
#include "inputs.cuh"
#include "layout.cuh"
#include "loss.cuh"
#include "multiply.cuh"

#include "gradient.cuh"
#include "layer.cuh"

// A kernel is named after its row of the table, as in `layer_8_8_4_2_16_3_2`.
#define TILE(kind, a, b, c, d, e, f, blocks)                                                     \
    extern "C" __global__ void __launch_bounds__((Tile<a, b, c, d, e, f>::THREADS), blocks)      \
        kind##_##a##_##b##_##c##_##d##_##e##_##f##_##blocks(const __grid_constant__ kind##_t job) { \
        run<Tile<a, b, c, d, e, f>>(job);                                                        \
    }
using layer_t = Layer;
using gradient_t = Gradient;
#include "tiles.txt"
