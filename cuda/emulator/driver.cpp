// A stand-in for the NVIDIA driver that runs the kernels' source on the processor, for tests where
// there is no GPU. Everything happens at once and in order, so it shows logic, not races or speed.
#include <ucontext.h>

#include <cstdlib>
#include <functional>
#include <map>
#include <mutex>
#include <string>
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
    {"transpose", bind(transpose)}, {"repack", bind(repack)},
#include "../kernels/tiles.txt"
};

// Each thread of a block is a coroutine, which a barrier suspends until the others have come.
struct Thread {
    ucontext_t context;
    bool is_done;
    alignas(64) char stack[1 << 16];
} threads[256];
ucontext_t scheduler;
const Task* running;

std::mutex device;
std::map<void*, size_t> allocations;
size_t allocated;
thread_local Graph* recording;

void run_grid(const Task& task, unsigned blocks, unsigned count) {
    std::lock_guard guard(device);
    running = &task, blockDim.x = count;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        for (Thread* thread = threads; thread < threads + count; thread++) {
            getcontext(&thread->context);
            thread->context.uc_stack = {thread->stack, 0, sizeof thread->stack};
            thread->context.uc_link = &scheduler;
            thread->is_done = false;
            makecontext(&thread->context, [] { (*running)(), threads[threadIdx.x].is_done = true; }, 0);
        }
        for (unsigned left = count; left > 0;) {
            for (threadIdx.x = 0; threadIdx.x < count; threadIdx.x++) {
                if (threads[threadIdx.x].is_done) continue;
                swapcontext(&scheduler, &threads[threadIdx.x].context);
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

static void __syncthreads() { swapcontext(&threads[threadIdx.x].context, &scheduler); }

#define NOTHING(name) int name() { return SUCCESS; }
#define HANDLE(name) int name(void** handle) { return *handle = &scheduler, SUCCESS; }
#define COPY(name) int name(void* to, void* from, size_t bytes) { return memcpy(to, from, bytes), SUCCESS; }

extern "C" {
NOTHING(cuInit) NOTHING(cuCtxSetCurrent) NOTHING(cuDevicePrimaryCtxRelease_v2) NOTHING(cuModuleUnload)
NOTHING(cuStreamDestroy_v2) NOTHING(cuStreamSynchronize) NOTHING(cuStreamWaitEvent)
NOTHING(cuEventDestroy_v2) NOTHING(cuEventRecord) NOTHING(cuEventSynchronize) NOTHING(cuGraphExecDestroy)
HANDLE(cuDevicePrimaryCtxRetain) HANDLE(cuCtxGetCurrent) HANDLE(cuModuleLoadData)
HANDLE(cuStreamCreate) HANDLE(cuEventCreate)
COPY(cuMemcpyHtoDAsync_v2) COPY(cuMemcpyDtoHAsync_v2) COPY(cuMemcpyDtoDAsync_v2)

int cuDeviceGet(int* ordinal) { return *ordinal = 0, SUCCESS; }
int cuDeviceGetName(char* name) { return strcpy(name, "emulated GPU"), SUCCESS; }
// Serves as the compute capability and the number of multiprocessors.
int cuDeviceGetAttribute(int* value) { return *value = 9, SUCCESS; }
int cuGetErrorString(int, const char** text) { return *text = "the emulator refuses", SUCCESS; }
int cuEventElapsedTime(float* time) { return *time = rand(), SUCCESS; }

int cuMemAllocAsync(void** address, size_t bytes) { return allocate(address, bytes); }
int cuMemHostAlloc(void** address, size_t bytes) { return allocate(address, bytes); }
int cuMemFreeAsync(void* address) { return release(address); }
int cuMemFreeHost(void* address) { return release(address); }
int cuMemsetD8Async(void* to, u8 value, size_t bytes) { return memset(to, value, bytes), SUCCESS; }

int cuModuleGetFunction(Kernel** kernel, void*, const char* name) {
    return kernels.contains(name) ? (*kernel = &kernels.at(name), SUCCESS) : NOT_FOUND;
}

int cuLaunchKernel(Kernel* kernel, u32 blocks, u32, u32, u32 count, u32, u32, u32, void*, void** arguments) {
    Task launch = [=, task = (*kernel)(arguments[0])] { run_grid(task, blocks, count); };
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
