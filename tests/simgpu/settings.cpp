// The SIMGPU_* variables. Each is read when it is needed, so a fork or a test can change it.
#include <climits>
#include <cstdlib>
#include <fstream>

#include "device.h"

namespace {

constexpr long kH100MemoryMib = 81559;
constexpr long kH100Capability = 90;
constexpr long kH100Multiprocessors = 132;

long number(const char* variable, long otherwise) {
  const char* text = getenv(variable);
  return text ? atol(text) : otherwise;
}

}  // namespace

namespace sim {

std::string device_name() {
  const char* name = getenv("SIMGPU_NAME");
  return name ? name : "Simulated GPU";
}

int device_count() { return number("SIMGPU_DEVICES", 1); }
int capability() { return number("SIMGPU_CAPABILITY", kH100Capability); }
int multiprocessors() { return number("SIMGPU_MULTIPROCESSORS", kH100Multiprocessors); }
size_t total_memory() { return size_t(number("SIMGPU_MEMORY_MIB", kH100MemoryMib)) << 20; }
bool cupti_refuses() { return getenv("SIMGPU_NO_CUPTI"); }
long lost_kernels() { return number("SIMGPU_LOST_KERNELS", 0); }
bool loses_graph_kernels() { return getenv("SIMGPU_LOST_GRAPH_KERNELS"); }
long cupti_record_limit() { return number("SIMGPU_CUPTI_RECORDS", LONG_MAX); }
int64_t cupti_delay_ns() { return number("SIMGPU_CUPTI_DELAY_US", 0) * 1000; }
bool instant_host() { return getenv("SIMGPU_INSTANT_HOST"); }

void log_call(const char* name) {
  if (const char* path = getenv("SIMGPU_LOG")) {
    std::ofstream(path, std::ios::app) << name << ' ' << current_device() << '\n';
  }
}

}  // namespace sim
