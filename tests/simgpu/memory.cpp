// The CUDA runtime's memory. Device memory is address space alone: it reads as zero, but for what small copies left.
#include <driver_types.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>

#include "device.h"

namespace {

constexpr int kPinnedHost = -1;         // in place of a device's index
constexpr int kValueLifeInKernels = 8;  // any of which may have overwritten the value
constexpr int64_t kTransferLatencyNs = 1000;
constexpr int64_t kHostCopyBytesPerNs = 25;
constexpr int64_t kDeviceCopyBytesPerNs = 1500;
constexpr int64_t kMemsetBytesPerNs = 3000;

struct Block {
  size_t bytes;
  int device;
};

// What a small copy put on the device.
struct Value {
  const char* start;
  std::string content;
  int64_t kernels_before;
};

// The bytes that cudaMallocAsync has handed out on one device. The pool reserves no more than those.
struct Pool {
  uint64_t used = 0;
  uint64_t used_peak = 0;
  uint64_t reserved_peak = 0;
};

struct Memory {
  std::recursive_mutex mutex;
  std::map<const char*, Block> blocks;
  size_t used_bytes[sim::kMaxDevices] = {};
  Pool pools[sim::kMaxDevices];
  std::deque<Value> values;  // oldest first
  int64_t kernels = 0;
};

Memory& memory() { return sim::lasting<Memory>(); }

const Block* block_of(const void* pointer) {
  auto after = memory().blocks.upper_bound(static_cast<const char*>(pointer));
  if (after == memory().blocks.begin()) return nullptr;
  const auto& [start, block] = *std::prev(after);
  return pointer < start + block.bytes ? &block : nullptr;
}

bool on_device(const void* pointer) {
  const Block* block = block_of(pointer);
  return block && block->device != kPinnedHost;
}

// One byte more than asked for, so that an empty block has an address too.
size_t mapped_bytes(size_t bytes) { return bytes + 1; }

int allocate(void** pointer, size_t bytes, int device) {
  std::lock_guard lock(memory().mutex);
  if (device != kPinnedHost) {
    if (memory().used_bytes[device] + bytes > sim::total_memory()) return sim::fail_with(cudaErrorMemoryAllocation);
    memory().used_bytes[device] += bytes;
  }
  int access = device == kPinnedHost ? PROT_READ | PROT_WRITE : PROT_NONE;
  *pointer = mmap(nullptr, mapped_bytes(bytes), access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  memory().blocks[static_cast<char*>(*pointer)] = {bytes, device};
  return cudaSuccess;
}

int release(void* pointer) {
  std::lock_guard lock(memory().mutex);
  auto entry = memory().blocks.extract(static_cast<char*>(pointer));
  if (!entry) return cudaSuccess;
  const Block& block = entry.mapped();
  if (block.device != kPinnedHost) memory().used_bytes[block.device] -= block.bytes;
  munmap(pointer, mapped_bytes(block.bytes));
  return cudaSuccess;
}

std::string read_device(const char* from, size_t bytes) {
  std::string content(bytes, 0);
  for (const Value& value : memory().values) {
    const char* first = std::max(value.start, from);
    const char* last = std::min(value.start + value.content.size(), from + bytes);
    if (first < last) memcpy(&content[first - from], &value.content[first - value.start], last - first);
  }
  return content;
}

sim::Work copy_work(void* to, const void* from, size_t bytes) {
  std::lock_guard lock(memory().mutex);
  auto direction = sim::Work::kOnDevice;
  if (!on_device(to)) direction = sim::Work::kToHost;
  if (!on_device(from)) direction = sim::Work::kToDevice;
  int64_t bytes_per_ns = direction == sim::Work::kOnDevice ? kDeviceCopyBytesPerNs : kHostCopyBytesPerNs;
  return {.kind = sim::Work::kCopy,
          .duration_ns = kTransferLatencyNs + int64_t(bytes) / bytes_per_ns,
          .bytes = bytes,
          .direction = direction,
          .pinned = block_of(to) && block_of(from)};
}

}  // namespace

void sim::carry_values(void* to, const void* from, size_t bytes) {
  std::lock_guard lock(memory().mutex);
  if (on_device(to) && bytes > kSmallBytes) return;
  const char* source = static_cast<const char*>(from);
  std::string content = on_device(from) ? read_device(source, bytes) : std::string(source, bytes);
  if (on_device(to)) {
    memory().values.push_back({static_cast<char*>(to), content, memory().kernels});
  } else {
    memcpy(to, content.data(), bytes);
  }
}

// Called for each kernel of torch or a library.
void sim::age_values() {
  std::lock_guard lock(memory().mutex);
  auto& values = memory().values;
  ++memory().kernels;
  while (!values.empty() && memory().kernels - values.front().kernels_before >= kValueLifeInKernels) values.pop_front();
}

EXPORT int cudaMalloc(void** pointer, size_t bytes) {
  sim::trace(RUNTIME_CALL(cudaMalloc_v3020), sim::now_ns());
  return allocate(pointer, bytes, sim::current_device());
}

EXPORT int cudaFree(void* pointer) {
  sim::trace(RUNTIME_CALL(cudaFree_v3020), sim::now_ns());
  return release(pointer);
}

EXPORT int cudaHostAlloc(void** pointer, size_t bytes) { return allocate(pointer, bytes, kPinnedHost); }
EXPORT int cudaFreeHost(void* pointer) { return release(pointer); }
DOES_NOTHING(cudaHostRegister)
DOES_NOTHING(cudaHostUnregister)

EXPORT int cudaMemGetInfo(size_t* free, size_t* total) {
  sim::call_back(RUNTIME_CALL(cudaMemGetInfo_v3020));
  *total = sim::total_memory();
  *free = *total - memory().used_bytes[sim::current_device()];
  return cudaSuccess;
}

EXPORT int cudaPointerGetAttributes(cudaPointerAttributes* attributes, void* pointer) {
  std::lock_guard lock(memory().mutex);
  *attributes = {};
  if (const Block* block = block_of(pointer)) {
    attributes->type = block->device == kPinnedHost ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = std::max(block->device, 0);
    attributes->devicePointer = pointer;
  }
  return cudaSuccess;
}

EXPORT int cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, void* stream) {
  sim::carry_values(to, from, bytes);
  sim::submit(RUNTIME_CALL(cudaMemcpyAsync_v3020), stream, {copy_work(to, from, bytes)});
  return cudaSuccess;
}

EXPORT int cudaMemcpy(void* to, const void* from, size_t bytes) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, nullptr);
}

EXPORT int cudaMemcpyPeerAsync(void* to, int /*device*/, const void* from, int /*device*/, size_t bytes, void* stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

EXPORT int cudaMemsetAsync(void* /*to*/, int /*value*/, size_t bytes, void* stream) {
  int64_t duration_ns = kTransferLatencyNs + int64_t(bytes) / kMemsetBytesPerNs;
  sim::Work work{.kind = sim::Work::kMemset, .duration_ns = duration_ns, .bytes = bytes};
  sim::submit(RUNTIME_CALL(cudaMemsetAsync_v3020), stream, {work});
  return cudaSuccess;
}

EXPORT int cudaMemset(void* to, int value, size_t bytes) { return cudaMemsetAsync(to, value, bytes, nullptr); }

// The stream-ordered allocator

EXPORT int cudaMallocAsync(void** pointer, size_t bytes) {
  sim::trace(RUNTIME_CALL(cudaMallocAsync_v11020), sim::now_ns());
  std::lock_guard lock(memory().mutex);
  if (int error = allocate(pointer, bytes, sim::current_device())) return error;
  Pool& pool = memory().pools[sim::current_device()];
  pool.used += bytes;
  pool.used_peak = std::max(pool.used_peak, pool.used);
  pool.reserved_peak = std::max(pool.reserved_peak, pool.used);
  return cudaSuccess;
}

EXPORT int cudaFreeAsync(void* pointer) {
  sim::trace(RUNTIME_CALL(cudaFreeAsync_v11020), sim::now_ns());
  std::lock_guard lock(memory().mutex);
  if (const Block* block = block_of(pointer)) memory().pools[block->device].used -= block->bytes;
  return release(pointer);
}

EXPORT int cudaDeviceGetDefaultMemPool(Pool** pool, int device) { return sim::answer(pool, &memory().pools[device]); }

EXPORT int cudaMemPoolGetAttribute(Pool* pool, cudaMemPoolAttr attribute, uint64_t* bytes) {
  std::lock_guard lock(memory().mutex);
  switch (attribute) {
    case cudaMemPoolAttrUsedMemCurrent:
    case cudaMemPoolAttrReservedMemCurrent:
      return sim::answer(bytes, pool->used);
    case cudaMemPoolAttrUsedMemHigh:
      return sim::answer(bytes, pool->used_peak);
    case cudaMemPoolAttrReservedMemHigh:
      return sim::answer(bytes, pool->reserved_peak);
    default:
      return sim::fail_with(cudaErrorNotSupported);
  }
}

// Setting a peak resets it.
EXPORT int cudaMemPoolSetAttribute(Pool* pool, cudaMemPoolAttr attribute) {
  std::lock_guard lock(memory().mutex);
  if (attribute == cudaMemPoolAttrUsedMemHigh) pool->used_peak = pool->used;
  if (attribute == cudaMemPoolAttrReservedMemHigh) pool->reserved_peak = pool->used;
  return cudaSuccess;
}

// What a graph allocates counts in the device's pool.
EXPORT int cudaDeviceGetGraphMemAttribute(int /*device*/, int /*attribute*/, uint64_t* bytes) {
  return sim::answer(bytes, 0);
}

DOES_NOTHING(cudaDeviceSetGraphMemAttribute)
DOES_NOTHING(cudaMemPoolSetAccess)
DOES_NOTHING(cudaMemPoolTrimTo)
