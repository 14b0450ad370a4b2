// The few instructions that C++ has no name for. The emulator has its own version of this file.
#pragma once

// As much as the launch has asked for.
__device__ inline float* shared_memory() {
    extern __shared__ __align__(16) float memory[];
    return memory;
}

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

// From Hopper on, a kernel starts while the one before it still runs. Every block must come here
// before it writes, or reads what that one writes. Older GPUs lack the instructions, so
// src/driver.rs removes the comment's mark only where they work.
__device__ inline void await_previous_kernel() {
    asm volatile("// hopper: griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}
