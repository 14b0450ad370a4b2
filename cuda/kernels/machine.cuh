// The few instructions that C++ has no name for. The emulator has its own version of this file.
#pragma once

// Begins to copy four floats to shared memory, or four zeros unless `is_inside`.
__device__ inline void copy_async(float* to, const float* from, bool is_inside) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(unsigned(__cvta_generic_to_shared(to))), "l"(from), "r"(is_inside ? 16 : 0)
                 : "memory");
}

__device__ inline void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int UNFINISHED> __device__ inline void await_copy_groups() {
    asm volatile("cp.async.wait_group %0;" ::"n"(UNFINISHED) : "memory");
}

// Asks for the 128 bytes at `address` to be brought into the second-level cache.
__device__ inline void prefetch(const float* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}
