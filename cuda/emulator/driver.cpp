// A stand-in for the NVIDIA driver that runs the kernels' source on the processor, for tests where
// there is no GPU. Everything happens at once and in order, so it shows logic, not races or speed.
#include <setjmp.h>
#include <ucontext.h>

#include <cstdlib>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "../kernels/all.cu"

namespace {

constexpr int SUCCESS = 0, OUT_OF_MEMORY = 2, NOT_FOUND = 500;
// Little, so that a test can run out of it.
constexpr size_t MEMORY_BYTES = 1 << 30;

using Task = std::function<void()>;
using Graph = std::vector<Task>;
// Copies a kernel's argument, and returns what each of its threads does.
using Kernel = std::function<Task(void*)>;

template <class Job> Kernel bind(void (*kernel)(Job)) {
    return [=](void* job) { return [=, own = *static_cast<Job*>(job)] { kernel(own); }; };
}

#undef TILE
#define TILE(kind, a, b, c, d, e, f, g) \
    {#kind "_" #a "_" #b "_" #c "_" #d "_" #e "_" #f "_" #g, bind(kind##_##a##_##b##_##c##_##d##_##e##_##f##_##g)},
std::map<std::string, Kernel> kernels = {
    {"draw", bind(draw)}, {"inputs", bind(inputs)}, {"loss", bind(loss)},
    {"head", bind(head)}, {"count", bind(count)},   {"repack", bind(repack)},
#include "../kernels/tiles.txt"
};

struct LaunchConfig {
    u32 blocks[3], threads[3], shared_bytes;
};

// Each thread of a block is a coroutine, which a barrier suspends until the others have come.
struct Thread {
    jmp_buf place;
    bool has_begun, is_done;
    alignas(64) char stack[1 << 16];
} threads[384];
jmp_buf scheduler;
const Task* running;
std::vector<Floats<4>> shared;

std::mutex device;
std::map<void*, size_t> allocations;
size_t allocated;
thread_local Graph* recording;

// Lets the current thread run up to its next barrier or its end.
[[gnu::noinline]] void resume(Thread& thread) {
    if (_setjmp(scheduler)) return;
    if (std::exchange(thread.has_begun, true)) _longjmp(thread.place, 1);
    // A context costs a system call, so it only serves to get onto the thread's stack.
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {thread.stack, 0, sizeof thread.stack};
    makecontext(&context, [] {
        for (;; __syncthreads()) (*running)(), threads[threadIdx.x].is_done = true;
    }, 0);
    setcontext(&context);
}

void run_grid(const Task& task, const LaunchConfig& config) {
    std::lock_guard guard(device);
    const u32 blocks = config.blocks[0], count = config.threads[0];
    // What a kernel reads without having written it spoils its result.
    shared.assign(config.shared_bytes / sizeof shared[0], {NAN, NAN, NAN, NAN});
    running = &task, blockDim.x = count;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        for (Thread* thread = threads; thread < threads + count; thread++) thread->is_done = false;
        for (unsigned left = count; left > 0;) {
            for (threadIdx.x = 0; threadIdx.x < count; threadIdx.x++) {
                if (threads[threadIdx.x].is_done) continue;
                resume(threads[threadIdx.x]);
                left -= threads[threadIdx.x].is_done;
            }
        }
    }
}

int allocate(void** address, size_t bytes) {
    std::lock_guard guard(device);
    if (allocated + bytes > MEMORY_BYTES) return OUT_OF_MEMORY;
    *address = aligned_alloc(256, (bytes + 255) / 256 * 256);
    allocated += allocations[*address] = bytes;
    return SUCCESS;
}

int release(void* address) {
    std::lock_guard guard(device);
    allocated -= allocations.extract(address).mapped();
    return free(address), SUCCESS;
}

}  // namespace

[[gnu::noinline]] static void __syncthreads() {
    if (!_setjmp(threads[threadIdx.x].place)) _longjmp(scheduler, 1);
}
static float* shared_memory() { return shared[0].lanes; }

#define NOTHING(name) int name() { return SUCCESS; }
#define HANDLE(name) int name(void** handle) { return *handle = &scheduler, SUCCESS; }
#define COPY(name) int name(void* to, void* from, size_t bytes) { return memcpy(to, from, bytes), SUCCESS; }

extern "C" {
NOTHING(cuInit) NOTHING(cuCtxSetCurrent) NOTHING(cuDevicePrimaryCtxRelease_v2) NOTHING(cuModuleUnload)
NOTHING(cuStreamDestroy_v2) NOTHING(cuStreamSynchronize) NOTHING(cuFuncSetAttribute)
NOTHING(cuEventDestroy_v2) NOTHING(cuEventRecord) NOTHING(cuEventSynchronize) NOTHING(cuGraphExecDestroy)
HANDLE(cuDevicePrimaryCtxRetain) HANDLE(cuCtxGetCurrent) HANDLE(cuModuleLoadData)
HANDLE(cuStreamCreate) HANDLE(cuEventCreate)
COPY(cuMemcpyHtoDAsync_v2) COPY(cuMemcpyDtoHAsync_v2)

int cuDeviceGet(int* ordinal) { return *ordinal = 0, SUCCESS; }
int cuDeviceGetName(char* name) { return strcpy(name, "emulated GPU"), SUCCESS; }
// Serves as the compute capability and the number of multiprocessors.
int cuDeviceGetAttribute(int* value) { return *value = 9, SUCCESS; }
int cuGetErrorString(int, const char** text) { return *text = "the emulator refuses", SUCCESS; }
int cuEventElapsedTime(float* time) { return *time = rand(), SUCCESS; }

int cuMemAllocAsync(void** address, size_t bytes) { return allocate(address, bytes); }
int cuMemFreeAsync(void* address) { return release(address); }
int cuMemsetD8Async(void* to, u8 value, size_t bytes) { return memset(to, value, bytes), SUCCESS; }

int cuModuleGetFunction(Kernel** kernel, void*, const char* name) {
    return kernels.contains(name) ? (*kernel = &kernels.at(name), SUCCESS) : NOT_FOUND;
}

int cuLaunchKernelEx(LaunchConfig* config, Kernel* kernel, void** arguments) {
    Task launch = [config = *config, task = (*kernel)(arguments[0])] { run_grid(task, config); };
    recording != nullptr ? recording->push_back(launch) : launch();
    return SUCCESS;
}

int cuStreamBeginCapture_v2() { return recording = new Graph, SUCCESS; }
int cuStreamEndCapture(void*, Graph** graph) { return *graph = recording, recording = nullptr, SUCCESS; }
int cuGraphInstantiateWithFlags(Graph** ready, Graph* graph) { return *ready = graph, SUCCESS; }
int cuGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
int cuGraphLaunch(Graph* graph) {
    for (Task& launch : *graph) launch();
    return SUCCESS;
}
}
