// The CUDA runtime's kernel launches. A kernel has its real name and a known duration, and computes nothing.
#include <driver_types.h>
#include <vector_types.h>

#include <cstring>
#include <unordered_map>
#include <unordered_set>

#include "device.h"

namespace {

constexpr int64_t kCyclesPerNs = 2;
constexpr int kTorchArchitectures[] = {120, 100, 90, 86, 80, 75};

struct Names {
  std::mutex mutex;
  std::unordered_map<const void*, const char*> of_functions;
  std::unordered_set<std::string> interned;
};

// What stands between <<< and >>>.
struct Configuration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  void* stream;
};

thread_local Configuration pushed;

Names& names() { return sim::lasting<Names>(); }

const char* name_of(const void* function) {
  std::lock_guard lock(names().mutex);
  auto found = names().of_functions.find(function);
  return found == names().of_functions.end() ? "kernel" : found->second;
}

// The newest code in torch's wheel that this device runs. CUB refuses any other answer.
int compiled_architecture() {
  for (int architecture : kTorchArchitectures) {
    if (architecture <= sim::capability()) return architecture;
  }
  return sim::capability();
}

int launch(sim::Call call, void* stream, const char* name, int64_t duration_ns) {
  sim::age_values();
  sim::submit(call, stream, {{.kind = sim::Work::kKernel, .duration_ns = duration_ns, .name = name}});
  return cudaSuccess;
}

int launch_registered(sim::Call call, const void* function, void** arguments, void* stream) {
  const char* name = name_of(function);
  int64_t duration_ns = sim::kKernelNs;
  if (strstr(name, "spin_kernel")) {  // torch.cuda._sleep(cycles)
    duration_ns += *static_cast<int64_t*>(arguments[0]) / kCyclesPerNs;
  }
  return launch(call, stream, name, duration_ns);
}

}  // namespace

// A copy of the name that lasts as long as the process.
const char* sim::intern(const std::string& name) {
  std::lock_guard lock(names().mutex);
  return names().interned.insert(name).first->c_str();
}

int sim::launch_library_kernel(void* stream, const char* name, int64_t duration_ns) {
  // CUDA 13's libraries go straight to the driver for most of their kernels.
  auto call = kCudaVersion >= 13000 ? DRIVER_CALL(cuLaunchKernelEx) : RUNTIME_CALL(cudaLaunchKernelExC_v11060);
  return launch(call, stream, name, duration_ns);
}

// What nvcc's generated code calls

EXPORT void** __cudaRegisterFatBinary() { return new void*; }
EXPORT int __cudaGetKernel(const void** kernel, const void* function) { return sim::answer(kernel, function); }
DOES_NOTHING(__cudaRegisterFatBinaryEnd)
DOES_NOTHING(__cudaRegisterVar)
DOES_NOTHING(__cudaUnregisterFatBinary)

EXPORT void __cudaRegisterFunction(void** /*binary*/, const char* function, char* /*on_device*/, const char* name) {
  std::lock_guard lock(names().mutex);
  names().of_functions[function] = name;
}

EXPORT int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  pushed = {grid, block, shared_bytes, stream};
  return cudaSuccess;
}

EXPORT int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

EXPORT int __cudaLaunchKernel(const void* function, dim3, dim3, void** arguments, size_t /*shared*/, void* stream) {
  return launch_registered(RUNTIME_CALL(cudaLaunchKernel_v7000), function, arguments, stream);
}

// The public functions

EXPORT int cudaLaunchKernel(const void* function, dim3, dim3, void** arguments, size_t /*shared*/, void* stream) {
  return launch_registered(RUNTIME_CALL(cudaLaunchKernel_v7000), function, arguments, stream);
}

EXPORT int cudaLaunchKernelExC(const cudaLaunchConfig_t* configuration, const void* function, void** arguments) {
  return launch_registered(RUNTIME_CALL(cudaLaunchKernelExC_v11060), function, arguments, configuration->stream);
}

EXPORT int cudaLaunchHostFunc(void* /*stream*/, void (*function)(void*), void* argument) {
  function(argument);
  return cudaSuccess;
}

EXPORT int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
  return sim::answer(blocks, sim::kActiveBlocksPerMultiprocessor);
}

EXPORT int cudaFuncGetAttributes(cudaFuncAttributes* attributes) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = compiled_architecture();
  attributes->maxThreadsPerBlock = sim::kMaxThreadsPerBlock;
  attributes->numRegs = sim::kRegistersPerThread;
  return cudaSuccess;
}

DOES_NOTHING(cudaFuncSetAttribute)
