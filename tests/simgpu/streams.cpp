// The CUDA runtime's streams, events and graphs. A stream is the time at which its queued work will have ended.
#include <driver_types.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <thread>
#include <utility>

#include "device.h"

namespace {

constexpr int64_t kLaunchLatencyNs = 5000;  // from the call to the start on an idle stream
constexpr int64_t kGapNs = 1000;            // between two pieces of work on a busy stream
constexpr uint32_t kDefaultStreamId = 7;    // as CUPTI numbers them
constexpr uint32_t kFirstCreatedStreamId = 13;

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

struct Streams {
  std::mutex mutex;
  std::deque<Stream> all;  // each device's default stream comes first
  uint32_t next_id = kFirstCreatedStreamId;

  Streams() {
    for (int device = 0; device < sim::kMaxDevices; ++device) all.push_back({device, kDefaultStreamId});
  }
};

Streams& streams() { return sim::lasting<Streams>(); }

Stream& stream_of(void* handle) {
  bool is_default = handle == nullptr || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  return is_default ? streams().all[sim::current_device()] : *static_cast<Stream*>(handle);
}

int64_t stream_free_at(void* handle) {
  std::lock_guard lock(streams().mutex);
  return stream_of(handle).free_at_ns;
}

int64_t device_free_at() {
  std::lock_guard lock(streams().mutex);
  int64_t free_at_ns = 0;
  for (const Stream& stream : streams().all) {
    if (stream.device == sim::current_device()) free_at_ns = std::max(free_at_ns, stream.free_at_ns);
  }
  return free_at_ns;
}

// With an instant host a stream never idles, so its clock is the sum of its work and lies far in the host's past.
int64_t next_start(const Stream& stream, int64_t called_ns) {
  if (sim::instant_host()) return stream.free_at_ns;
  return std::max(called_ns + kLaunchLatencyNs, stream.free_at_ns + kGapNs);
}

int readiness(sim::Call call, int64_t time_ns) {
  sim::call_back(call);
  return time_ns <= sim::now_ns() ? cudaSuccess : cudaErrorNotReady;
}

// It spins, because a sleep of a few microseconds lasts far longer.
void keep_host_busy_until(int64_t time_ns) {
  while (sim::now_ns() < time_ns) continue;
}

int wait_until(sim::Call call, int64_t time_ns) {
  int64_t began_ns = sim::now_ns();
  while (sim::now_ns() < time_ns) std::this_thread::sleep_for(std::chrono::nanoseconds(time_ns - sim::now_ns()));
  sim::trace(call, began_ns);
  return cudaSuccess;
}

}  // namespace

int64_t sim::now_ns() { return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count(); }

void sim::submit(Call call, void* handle, const std::vector<Work>& work) {
  int64_t began_ns = now_ns();
  if (cupti_is_attached()) keep_host_busy_until(began_ns + cupti_delay_ns());
  std::lock_guard lock(streams().mutex);
  Stream& stream = stream_of(handle);
  int64_t called_ns = now_ns();
  std::vector<Queued> queued;
  for (const Work& piece : work) {
    if (stream.capture) {
      stream.capture->push_back(piece);
      continue;
    }
    int64_t start_ns = next_start(stream, called_ns);
    stream.free_at_ns = start_ns + piece.duration_ns;
    queued.push_back({piece, stream.device, stream.id, start_ns});
  }
  trace(call, began_ns, queued);
}

EXPORT int cudaDeviceSynchronize() {
  sim::log_call("cudaDeviceSynchronize");
  return wait_until(RUNTIME_CALL(cudaDeviceSynchronize_v3020), device_free_at());
}

// Streams

EXPORT int cudaStreamCreate(Stream** stream) {
  std::lock_guard lock(streams().mutex);
  streams().all.push_back({sim::current_device(), streams().next_id++});
  return sim::answer(stream, &streams().all.back());
}

EXPORT int cudaStreamCreateWithFlags(Stream** stream) { return cudaStreamCreate(stream); }
EXPORT int cudaStreamCreateWithPriority(Stream** stream) { return cudaStreamCreate(stream); }
EXPORT int cudaStreamGetPriority(void* /*stream*/, int* priority) { return sim::answer(priority, 0); }
DOES_NOTHING(cudaStreamDestroy)

EXPORT int cudaStreamQuery(void* stream) {
  return readiness(RUNTIME_CALL(cudaStreamQuery_v3020), stream_free_at(stream));
}

EXPORT int cudaStreamSynchronize(void* stream) {
  sim::log_call("cudaStreamSynchronize");
  return wait_until(RUNTIME_CALL(cudaStreamSynchronize_v3020), stream_free_at(stream));
}

EXPORT int cudaStreamWaitEvent(void* handle, Event* event) {
  std::lock_guard lock(streams().mutex);
  Stream& stream = stream_of(handle);
  stream.free_at_ns = std::max(stream.free_at_ns, event->at_ns);
  sim::trace(RUNTIME_CALL(cudaStreamWaitEvent_v3020), sim::now_ns());
  return cudaSuccess;
}

// Events

EXPORT int cudaEventCreate(Event** event) { return sim::answer(event, new Event); }
EXPORT int cudaEventCreateWithFlags(Event** event) { return cudaEventCreate(event); }
EXPORT int cudaEventQuery(Event* event) { return readiness(RUNTIME_CALL(cudaEventQuery_v3020), event->at_ns); }

EXPORT int cudaEventDestroy(Event* event) {
  delete event;
  return cudaSuccess;
}

EXPORT int cudaEventRecord(Event* event, void* stream) {
  int64_t free_at_ns = stream_free_at(stream);
  event->at_ns = sim::instant_host() ? free_at_ns : std::max(sim::now_ns(), free_at_ns);
  sim::trace(RUNTIME_CALL(cudaEventRecord_v3020), sim::now_ns());
  return cudaSuccess;
}

EXPORT int cudaEventRecordWithFlags(Event* event, void* stream) { return cudaEventRecord(event, stream); }

EXPORT int cudaEventSynchronize(Event* event) {
  sim::log_call("cudaEventSynchronize");
  return wait_until(RUNTIME_CALL(cudaEventSynchronize_v3020), event->at_ns);
}

EXPORT int cudaEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  if (std::max(start->at_ns, end->at_ns) > sim::now_ns()) return cudaErrorNotReady;
  return sim::answer(milliseconds, (end->at_ns - start->at_ns) / 1e6);
}

// Graphs

EXPORT int cudaStreamBeginCapture(void* stream) {
  std::lock_guard lock(streams().mutex);
  stream_of(stream).capture = new Graph;
  return cudaSuccess;
}

EXPORT int cudaStreamEndCapture(void* stream, Graph** graph) {
  std::lock_guard lock(streams().mutex);
  return sim::answer(graph, std::exchange(stream_of(stream).capture, nullptr));
}

EXPORT int cudaStreamGetCaptureInfo(void* stream, int* status, unsigned long long* id, Graph** graph) {
  std::lock_guard lock(streams().mutex);
  Graph* capture = stream_of(stream).capture;
  *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (id) *id = reinterpret_cast<uintptr_t>(capture);
  if (graph) *graph = capture;
  return cudaSuccess;
}

EXPORT int cudaStreamGetCaptureInfo_v2(void* stream, int* status, unsigned long long* id, Graph** graph) {
  return cudaStreamGetCaptureInfo(stream, status, id, graph);
}

EXPORT int cudaStreamIsCapturing(void* stream, int* status) {
  return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr);
}

EXPORT int cudaGraphGetNodes(Graph* graph, void* /*nodes*/, size_t* count) { return sim::answer(count, graph->size()); }
EXPORT int cudaGraphInstantiate(Graph** runnable, Graph* graph) { return sim::answer(runnable, graph); }
EXPORT int cudaGraphInstantiateWithFlags(Graph** runnable, Graph* graph) { return sim::answer(runnable, graph); }

EXPORT int cudaGraphLaunch(Graph* graph, void* stream) {
  sim::submit(RUNTIME_CALL(cudaGraphLaunch_v10000), stream, *graph);
  return cudaSuccess;
}

DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)
DOES_NOTHING(cudaGraphDestroy)
DOES_NOTHING(cudaGraphExecDestroy)
DOES_NOTHING(cudaGraphRetainUserObject)
DOES_NOTHING(cudaUserObjectCreate)
DOES_NOTHING(cudaUserObjectRelease)
