// The CUDA runtime: devices, memory, streams, events, launches and graphs.
#include <cupti_runtime_cbid.h>
#include <dlfcn.h>
#include <driver_types.h>
#include <sys/mman.h>
#include <vector_types.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "device.h"

#define RUNTIME(name) sim::Call{false, CUPTI_RUNTIME_TRACE_CBID_##name}
#define LOCKED std::lock_guard<std::recursive_mutex> lock(state().mutex)

namespace {

using Graph = std::vector<sim::Work>;

struct Stream {
  int device;
  uint32_t id;
  int64_t free_at_ns = 0;
  Graph* capture = nullptr;
};

struct Event {
  int64_t at_ns = 0;
};

struct Block {
  size_t bytes;
  int device;  // -1 for pinned host memory
};

// What a small copy put on the device. It fades after a few kernels, any of which may have overwritten it.
struct Value {
  const char* start;
  std::string content;
  int64_t kernels_before;
};

struct State {
  std::recursive_mutex mutex;
  std::vector<Stream*> streams;
  std::map<const char*, Block> blocks;
  std::unordered_map<const void*, const char*> kernel_names;
  std::unordered_set<std::string> names;
  std::vector<Value> values;  // oldest first
  int64_t kernels = 0;
  size_t used[8] = {};

  State() {
    for (int device = 0; device < 8; ++device) streams.push_back(new Stream{device, 7});
  }
};

// Never destroyed: torch registers kernels before main and frees memory after it.
State& state() {
  static State* state = new State;
  return *state;
}

thread_local int last_error = 0;
thread_local struct { dim3 grid, block; size_t shared; void* stream; } configuration;

long setting(const char* name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }
size_t total_memory() { return size_t(setting("SIMGPU_MEMORY_MIB", 81559)) << 20; }
int capability() { return setting("SIMGPU_CAPABILITY", 90); }

Stream& stream_of(void* handle) { return uintptr_t(handle) <= 2 ? *state().streams[sim::current_device()] : *(Stream*)handle; }

const Block* block_of(const void* pointer) {
  auto after = state().blocks.upper_bound((const char*)pointer);
  if (after == state().blocks.begin()) return nullptr;
  --after;
  return pointer < after->first + after->second.bytes ? &after->second : nullptr;
}

bool on_device(const void* pointer) {
  const Block* block = block_of(pointer);
  return block && block->device >= 0;
}

int allocate(void** pointer, size_t bytes, int device) {
  LOCKED;
  if (device >= 0 && state().used[device] + bytes > total_memory()) return last_error = cudaErrorMemoryAllocation;
  *pointer = mmap(nullptr, bytes + 1, device < 0 ? PROT_READ | PROT_WRITE : PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  state().blocks[(char*)*pointer] = {bytes, device};
  if (device >= 0) state().used[device] += bytes;
  return 0;
}

int release(void* pointer) {
  LOCKED;
  auto found = state().blocks.find((char*)pointer);
  if (found == state().blocks.end()) return 0;
  if (found->second.device >= 0) state().used[found->second.device] -= found->second.bytes;
  munmap(pointer, found->second.bytes + 1);
  state().blocks.erase(found);
  return 0;
}

int launch_registered(sim::Call call, const void* function, void** arguments, void* stream) {
  LOCKED;
  auto found = state().kernel_names.find(function);
  const char* name = found == state().kernel_names.end() ? "kernel" : found->second;
  int64_t spin_ns = strstr(name, "spin_kernel") ? *(int64_t*)arguments[0] / 2 : 0;  // torch.cuda._sleep, at 2 GHz
  ++state().kernels;
  sim::submit(call, stream, {{sim::Work::kKernel, name, sim::kKernelNs + spin_ns}});
  return 0;
}

int64_t free_at(void* stream) {
  LOCKED;
  return stream_of(stream).free_at_ns;
}

}  // namespace

namespace sim {

int64_t now_ns() { return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count(); }
int device_count() { return setting("SIMGPU_DEVICES", 1); }

int& current_device() {
  thread_local int device = 0;
  return device;
}

const char* intern(const std::string& name) {
  LOCKED;
  return state().names.insert(name).first->c_str();
}

void submit(Call call, void* handle, const std::vector<Work>& work) {
  LOCKED;
  Stream& stream = stream_of(handle);
  int64_t began = now_ns();
  std::vector<Queued> queued;
  for (const Work& piece : work) {
    if (stream.capture) {
      stream.capture->push_back(piece);
      continue;
    }
    int64_t start = std::max(began + 5000, stream.free_at_ns + 1000);
    stream.free_at_ns = start + piece.duration_ns;
    queued.push_back({piece, stream.device, stream.id, start});
  }
  trace(call, began, queued);
}

void launch(void* stream, const char* name, int64_t duration_ns) {
  LOCKED;
  ++state().kernels;
  submit(RUNTIME(cudaLaunchKernelExC_v11060), stream, {{Work::kKernel, name, duration_ns}});
}

void wait_until(Call call, int64_t time_ns) {
  int64_t began = now_ns();
  while (now_ns() < time_ns) std::this_thread::sleep_for(std::chrono::nanoseconds(time_ns - now_ns()));
  trace(call, began, {});
}

void carry_values(void* to, const void* from, size_t bytes) {
  LOCKED;
  auto& values = state().values;
  values.erase(values.begin(), std::find_if(values.begin(), values.end(), [](auto& value) { return state().kernels - value.kernels_before < 8; }));
  if (on_device(to) && bytes > kSmallBytes) return;
  if (!on_device(to) && !on_device(from)) return (void)memmove(to, from, bytes);
  std::string content(bytes, 0);
  if (!on_device(from)) {
    memcpy(content.data(), from, bytes);
  } else {
    for (auto& [start, stored, _] : values) {
      const char *first = std::max(start, (const char*)from), *last = std::min(start + stored.size(), (const char*)from + bytes);
      if (first < last) memcpy(&content[first - (const char*)from], &stored[first - start], last - first);
    }
  }
  if (on_device(to)) values.push_back({(char*)to, content, state().kernels});
  else memcpy(to, content.data(), bytes);
}

}  // namespace sim

// Devices

API int cudaGetDeviceCount(int* count) { return *count = sim::device_count(), 0; }
API int cudaGetDevice(int* device) { return *device = sim::current_device(), 0; }
API int cudaSetDevice(int device) { return device < sim::device_count() ? (sim::current_device() = device, 0) : (last_error = cudaErrorInvalidDevice); }
API int cudaDriverGetVersion(int* version) { return *version = 13000, 0; }
API int cudaRuntimeGetVersion(int* version) { return *version = 13000, 0; }
API int cudaGetLastError() { return std::exchange(last_error, 0); }
API int cudaPeekAtLastError() { return last_error; }
API int cudaDeviceCanAccessPeer(int* can) { return *can = 0, 0; }
API int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -5, 0; }

API int cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  *p = {};
  snprintf(p->name, sizeof p->name, "%s", getenv("SIMGPU_NAME") ?: "Simulated GPU");
  p->uuid.bytes[0] = device + 1;
  p->major = capability() / 10, p->minor = capability() % 10;
  p->totalGlobalMem = total_memory(), p->totalConstMem = 65536, p->l2CacheSize = 50 << 20, p->memoryBusWidth = 5120;
  p->multiProcessorCount = 132, p->warpSize = 32, p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->maxThreadsPerBlock = 1024, p->maxThreadsPerMultiProcessor = 2048, p->maxBlocksPerMultiProcessor = 32;
  p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024, p->maxThreadsDim[2] = 64;
  p->maxGridSize[0] = INT32_MAX, p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->sharedMemPerBlock = 49152, p->sharedMemPerBlockOptin = 232448, p->sharedMemPerMultiprocessor = 233472;
  p->unifiedAddressing = p->cooperativeLaunch = p->concurrentKernels = 1;
  return 0;
}

API int cudaDeviceGetAttribute(int* value, int attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = capability() / 10; break;
    case cudaDevAttrComputeCapabilityMinor: *value = capability() % 10; break;
    case cudaDevAttrMultiProcessorCount: *value = 132; break;
    case cudaDevAttrWarpSize: *value = 32; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = 1024; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = 2048; break;
    case cudaDevAttrMaxGridDimX: *value = INT32_MAX; break;
    case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: *value = 65535; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = 49152; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = 232448; break;
    case cudaDevAttrMaxRegistersPerBlock: case cudaDevAttrMaxRegistersPerMultiprocessor: *value = 65536; break;
    case cudaDevAttrClockRate: *value = 1980000; break;
    case cudaDevAttrMemoryClockRate: *value = 2619000; break;
    case cudaDevAttrGlobalMemoryBusWidth: *value = 5120; break;
    default: *value = 0;
  }
  return 0;
}

API int cudaDeviceSynchronize() {
  int64_t end = 0;
  {
    LOCKED;
    for (Stream* stream : state().streams)
      if (stream->device == sim::current_device()) end = std::max(end, stream->free_at_ns);
  }
  return sim::wait_until(RUNTIME(cudaDeviceSynchronize_v3020), end), 0;
}

API int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, int* status) {
  *function = dlsym(RTLD_DEFAULT, name) ?: (void*)+[] { return int(cudaErrorNotSupported); };
  if (status) *status = 0;
  return 0;
}

// With SIMGPU_LOG set, that file gets a line for each call, with the device that was current.
static int log_call(const char* name) {
  if (FILE* log = getenv("SIMGPU_LOG") ? fopen(getenv("SIMGPU_LOG"), "a") : nullptr) fprintf(log, "%s %d\n", name, sim::current_device()), fclose(log);
  return 0;
}
API int cudaProfilerStart() { return log_call("cudaProfilerStart"); }
API int cudaProfilerStop() { return log_call("cudaProfilerStop"); }

// Memory

API int cudaMalloc(void** pointer, size_t bytes) {
  sim::trace(RUNTIME(cudaMalloc_v3020), sim::now_ns(), {});
  return allocate(pointer, bytes, sim::current_device());
}
API int cudaHostAlloc(void** pointer, size_t bytes) { return allocate(pointer, bytes, -1); }
API int cudaFree(void* pointer) { return sim::trace(RUNTIME(cudaFree_v3020), sim::now_ns(), {}), release(pointer); }
API int cudaFreeHost(void* pointer) { return release(pointer); }
API int cudaMemGetInfo(size_t* free, size_t* total) { return *total = total_memory(), *free = *total - state().used[sim::current_device()], 0; }

API int cudaPointerGetAttributes(cudaPointerAttributes* attributes, void* pointer) {
  LOCKED;
  *attributes = {};
  if (const Block* block = block_of(pointer)) {
    attributes->type = block->device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = std::max(block->device, 0), attributes->devicePointer = pointer;
  }
  return 0;
}

API int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, void* stream) {
  LOCKED;
  sim::carry_values(to, from, bytes);
  int direction = !on_device(from) ? 1 : !on_device(to) ? 2 : 8;
  int64_t duration = 1000 + bytes / (direction == 8 ? 1500 : 25);
  sim::submit(RUNTIME(cudaMemcpyAsync_v3020), stream, {{sim::Work::kCopy, "", duration, bytes, direction, block_of(to) && block_of(from)}});
  return 0;
}

API int cudaMemsetAsync(void*, int, size_t bytes, void* stream) {
  return sim::submit(RUNTIME(cudaMemsetAsync_v3020), stream, {{sim::Work::kMemset, "", int64_t(1000 + bytes / 3000), bytes}}), 0;
}

API int cudaMemcpy(void* to, const void* from, size_t bytes) { return cudaMemcpyAsync(to, from, bytes, 0, nullptr); }
API int cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, void* stream) { return cudaMemcpyAsync(to, from, bytes, 0, stream); }
API int cudaMemset(void* to, int, size_t bytes) { return cudaMemsetAsync(to, 0, bytes, nullptr); }

// Streams and events

API int cudaStreamCreate(Stream** stream) {
  LOCKED;
  state().streams.push_back(*stream = new Stream{sim::current_device(), uint32_t(12 + state().streams.size())});
  return 0;
}
API int cudaStreamCreateWithFlags(Stream** stream) { return cudaStreamCreate(stream); }
API int cudaStreamCreateWithPriority(Stream** stream) { return cudaStreamCreate(stream); }
API int cudaStreamGetPriority(void*, int* priority) { return *priority = 0, 0; }
API int cudaStreamQuery(void* stream) { return free_at(stream) <= sim::now_ns() ? 0 : cudaErrorNotReady; }
API int cudaStreamSynchronize(void* stream) { return sim::wait_until(RUNTIME(cudaStreamSynchronize_v3020), free_at(stream)), 0; }

API int cudaEventCreate(Event** event) { return *event = new Event, 0; }
API int cudaEventCreateWithFlags(Event** event) { return cudaEventCreate(event); }
API int cudaEventDestroy(Event* event) { return delete event, 0; }
API int cudaEventQuery(Event* event) { return event->at_ns <= sim::now_ns() ? 0 : cudaErrorNotReady; }
API int cudaEventSynchronize(Event* event) { return sim::wait_until(RUNTIME(cudaEventSynchronize_v3020), event->at_ns), 0; }

API int cudaEventRecord(Event* event, void* stream) {
  LOCKED;
  event->at_ns = std::max(sim::now_ns(), free_at(stream));
  return sim::trace(RUNTIME(cudaEventRecord_v3020), sim::now_ns(), {}), 0;
}
API int cudaEventRecordWithFlags(Event* event, void* stream) { return cudaEventRecord(event, stream); }

API int cudaEventElapsedTime(float* ms, Event* start, Event* end) {
  if (cudaEventQuery(start) || cudaEventQuery(end)) return cudaErrorNotReady;
  return *ms = (end->at_ns - start->at_ns) / 1e6, 0;
}

API int cudaStreamWaitEvent(void* handle, Event* event) {
  LOCKED;
  Stream& stream = stream_of(handle);
  stream.free_at_ns = std::max(stream.free_at_ns, event->at_ns);
  return sim::trace(RUNTIME(cudaStreamWaitEvent_v3020), sim::now_ns(), {}), 0;
}

// Launches

API void** __cudaRegisterFatBinary() { return new void*; }
API void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  LOCKED;
  state().kernel_names[function] = name;
}
API int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) { return configuration = {grid, block, shared, stream}, 0; }
API int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = configuration.grid, *block = configuration.block, *shared = configuration.shared, *stream = configuration.stream;
  return 0;
}
API int __cudaGetKernel(const void** kernel, const void* function) { return *kernel = function, 0; }
API int cudaLaunchKernel(const void* function, dim3, dim3, void** arguments, size_t, void* stream) {
  return launch_registered(RUNTIME(cudaLaunchKernel_v7000), function, arguments, stream);
}
API int __cudaLaunchKernel(const void* function, dim3, dim3, void** arguments, size_t, void* stream) {
  return launch_registered(RUNTIME(cudaLaunchKernel_v7000), function, arguments, stream);
}
API int cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  return launch_registered(RUNTIME(cudaLaunchKernelExC_v11060), function, arguments, config->stream);
}
API int cudaLaunchHostFunc(void*, void (*function)(void*), void* argument) { return function(argument), 0; }
API int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return *blocks = 2, 0; }

API int cudaFuncGetAttributes(cudaFuncAttributes* attributes) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = capability();
  attributes->maxThreadsPerBlock = 1024, attributes->numRegs = 32;
  return 0;
}

// Graphs

API int cudaStreamBeginCapture(void* stream) {
  LOCKED;
  return stream_of(stream).capture = new Graph, 0;
}

API int cudaStreamEndCapture(void* stream, Graph** graph) {
  LOCKED;
  return *graph = std::exchange(stream_of(stream).capture, nullptr), 0;
}

API int cudaStreamGetCaptureInfo(void* stream, int* status, unsigned long long* id, Graph** graph) {
  LOCKED;
  Graph* capture = stream_of(stream).capture;
  *status = capture != nullptr;
  if (id) *id = (unsigned long long)capture;
  if (graph) *graph = capture;
  return 0;
}

API int cudaStreamIsCapturing(void* stream, int* status) { return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr); }
API int cudaGraphGetNodes(Graph* graph, void*, size_t* count) { return *count = graph->size(), 0; }
API int cudaGraphInstantiateWithFlags(Graph** runnable, Graph* graph) { return *runnable = graph, 0; }
API int cudaGraphLaunch(Graph* graph, void* stream) { return sim::submit(RUNTIME(cudaGraphLaunch_v10000), stream, *graph), 0; }

SUCCEEDS(__cudaRegisterFatBinaryEnd) SUCCEEDS(__cudaRegisterVar) SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(cudaFuncSetAttribute) SUCCEEDS(cudaHostRegister) SUCCEEDS(cudaHostUnregister) SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode) SUCCEEDS(cudaGraphDestroy) SUCCEEDS(cudaGraphExecDestroy)
SUCCEEDS(cudaUserObjectCreate) SUCCEEDS(cudaUserObjectRelease) SUCCEEDS(cudaGraphRetainUserObject)
