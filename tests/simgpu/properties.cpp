// The CUDA runtime's devices, which have an H100's properties, and its errors and profiler control.
#include <dlfcn.h>
#include <driver_types.h>

#include <utility>

#include "device.h"

namespace {

constexpr int kWarpSize = 32;
constexpr int kMaxBlocksPerMultiprocessor = 32;
constexpr int kMaxBlockDepth = 64;
constexpr int kMaxGridSide = 65535;  // in y and z
constexpr int kRegisters = 65536;
constexpr int kConstantBytes = 65536;
constexpr int kL2Bytes = 50 << 20;
constexpr int kSharedBytesPerBlock = 49152;
constexpr int kSharedBytesPerBlockOptIn = 232448;
constexpr int kSharedBytesPerMultiprocessor = 233472;
constexpr int kClockKhz = 1980000;
constexpr int kMemoryClockKhz = 2619000;
constexpr int kMemoryBusBits = 5120;
constexpr int kGreatestStreamPriority = -5;

thread_local int last_error = cudaSuccess;

// From the CUDA programming guide's table of compute capabilities.
int threads_per_multiprocessor() {
  const int capability = sim::capability();
  return capability == 86 || capability == 89 || capability == 120 ? 1536 : 2048;
}

int attribute_value(int attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return sim::capability() / 10;
    case cudaDevAttrComputeCapabilityMinor:
      return sim::capability() % 10;
    case cudaDevAttrMultiProcessorCount:
      return sim::multiprocessors();
    case cudaDevAttrWarpSize:
      return kWarpSize;
    case cudaDevAttrMaxThreadsPerBlock:
      return sim::kMaxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return threads_per_multiprocessor();
    case cudaDevAttrMaxGridDimX:
      return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ:
      return kMaxGridSide;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return kSharedBytesPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return kSharedBytesPerBlockOptIn;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor:
      return kRegisters;
    case cudaDevAttrClockRate:
      return kClockKhz;
    case cudaDevAttrMemoryClockRate:
      return kMemoryClockKhz;
    case cudaDevAttrGlobalMemoryBusWidth:
      return kMemoryBusBits;
    default:
      return 0;
  }
}

void describe_threads(cudaDeviceProp& properties) {
  properties.multiProcessorCount = sim::multiprocessors();
  properties.warpSize = kWarpSize;
  properties.maxThreadsPerBlock = sim::kMaxThreadsPerBlock;
  properties.maxThreadsPerMultiProcessor = threads_per_multiprocessor();
  properties.maxBlocksPerMultiProcessor = kMaxBlocksPerMultiprocessor;
  properties.maxThreadsDim[0] = properties.maxThreadsDim[1] = sim::kMaxThreadsPerBlock;
  properties.maxThreadsDim[2] = kMaxBlockDepth;
  properties.maxGridSize[0] = INT32_MAX;
  properties.maxGridSize[1] = properties.maxGridSize[2] = kMaxGridSide;
  properties.cooperativeLaunch = properties.concurrentKernels = true;
}

void describe_memory(cudaDeviceProp& properties) {
  properties.totalGlobalMem = sim::total_memory();
  properties.totalConstMem = kConstantBytes;
  properties.l2CacheSize = kL2Bytes;
  properties.memoryBusWidth = kMemoryBusBits;
  properties.regsPerBlock = properties.regsPerMultiprocessor = kRegisters;
  properties.sharedMemPerBlock = kSharedBytesPerBlock;
  properties.sharedMemPerBlockOptin = kSharedBytesPerBlockOptIn;
  properties.sharedMemPerMultiprocessor = kSharedBytesPerMultiprocessor;
  properties.unifiedAddressing = true;
}

int not_supported() { return cudaErrorNotSupported; }

}  // namespace

int& sim::current_device() {
  thread_local int device = 0;
  return device;
}

int sim::fail_with(int error) {
  last_error = error;
  return error;
}

EXPORT int cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
EXPORT int cudaPeekAtLastError() { return last_error; }
EXPORT int cudaDriverGetVersion(int* version) { return sim::answer(version, sim::kCudaVersion); }
EXPORT int cudaRuntimeGetVersion(int* version) { return sim::answer(version, sim::kCudaVersion); }
EXPORT int cudaGetDeviceCount(int* count) { return sim::answer(count, sim::device_count()); }
EXPORT int cudaDeviceCanAccessPeer(int* can_access) { return sim::answer(can_access, false); }
EXPORT int cudaDeviceGetAttribute(int* value, int attribute) { return sim::answer(value, attribute_value(attribute)); }

EXPORT int cudaGetDevice(int* device) {
  sim::call_back(RUNTIME_CALL(cudaGetDevice_v3020));
  return sim::answer(device, sim::current_device());
}

EXPORT int cudaSetDevice(int device) {
  if (device >= sim::device_count()) return sim::fail_with(cudaErrorInvalidDevice);
  sim::current_device() = device;
  return cudaSuccess;
}

EXPORT int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = kGreatestStreamPriority;
  return cudaSuccess;
}

EXPORT int cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  sim::device_name().copy(properties->name, sizeof properties->name - 1);
  properties->uuid.bytes[0] = device + 1;
  properties->major = attribute_value(cudaDevAttrComputeCapabilityMajor);
  properties->minor = attribute_value(cudaDevAttrComputeCapabilityMinor);
  describe_threads(*properties);
  describe_memory(*properties);
  return cudaSuccess;
}

EXPORT int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                            unsigned long long /*flags*/, int* status) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : reinterpret_cast<void*>(not_supported);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// CUDA 12's names

EXPORT int cudaGetDeviceProperties_v2(cudaDeviceProp* properties, int device) {
  return cudaGetDeviceProperties(properties, device);
}

EXPORT int cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags, int* status) {
  return cudaGetDriverEntryPointByVersion(name, function, sim::kCudaVersion, flags, status);
}

// Profiler control

EXPORT int cudaProfilerStart() {
  sim::log_call("cudaProfilerStart");
  return cudaSuccess;
}

EXPORT int cudaProfilerStop() {
  sim::log_call("cudaProfilerStop");
  return cudaSuccess;
}
