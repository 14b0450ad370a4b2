// Every kernel. After a change, `cuda/compile.py` rewrites the PTX that the binary carries.
#include <machine.cuh>

#include "basics.cuh"
#include "dense.cuh"
#include "evaluation.cuh"
#include "gradient.cuh"
#include "inputs.cuh"
#include "layout.cuh"
#include "output.cuh"

// A product's kernel is named after its row of the table, as in `forward_8_8_4_2_16_3_0`.
#define TILE(kind, a, b, c, d, e, f, g)                                                        \
    extern "C" __global__ void __launch_bounds__((Tiling<a, b, c, d, e, f, g>::THREADS), 1)    \
        kind##_##a##_##b##_##c##_##d##_##e##_##f##_##g(const __grid_constant__ kind##_t job) { \
        kind<Tiling<a, b, c, d, e, f, g>>(job);                                                \
    }
using forward_t = Forward;
using backward_t = Backward;
using gradient_t = Gradient;
#include "tiles.txt"
