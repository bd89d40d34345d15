// cuDNN. Each call that would compute is one kernel, and none asks for a workspace.
#include <dlfcn.h>

#include "device.h"

namespace {

constexpr int64_t kGraphNs = 50000;  // a convolution, an attention or a pass of a recurrent layer
constexpr int64_t kBatchNormNs = 8000;
constexpr size_t kStateBytes = 256;

// The values of cuDNN's own enumerations.
enum AttributeType { kInt64 = 3, kInt32 = 23 };
enum Attribute { kHeuristicResults = 202, kEngineOfConfiguration = 300, kEngineCount = 802 };
enum DataType { kFloat = 0, kDouble = 1 };
enum Cell { kLstm = 2, kGru = 3 };

// Parameters that are not read.
using Descriptor = void*;
using Mode = int;

struct Handle {
  void* stream = nullptr;
};

// A recurrent layer's weight space: the matrices of each layer and direction in turn, then all the biases. Within a
// layer, each gate's input matrix comes first, then each gate's recurrent one, then the projection.
struct Rnn {
  int gates;
  int directions;
  int data_type;
  int input_size;
  int hidden_size;
  int output_size;  // less than hidden_size with a projection
  int layers;       // each direction counts

  size_t item_bytes() const {
    if (data_type == kDouble) return 8;
    return data_type == kFloat ? 4 : 2;
  }

  int matrices_per_layer() const { return output_size < hidden_size ? 2 * gates + 1 : 2 * gates; }
  bool is_projection(int matrix) const { return matrix == 2 * gates; }
  int rows(int matrix) const { return is_projection(matrix) ? output_size : hidden_size; }

  int columns(int layer, int matrix) const {
    if (is_projection(matrix)) return hidden_size;
    if (matrix >= gates) return output_size;
    return layer < directions ? input_size : directions * output_size;
  }

  size_t matrix_offset(int layer, int matrix) const {
    size_t items = 0;
    for (int index = 0; index < layer * matrices_per_layer() + matrix; ++index) {
      int earlier_layer = index / matrices_per_layer();
      int earlier_matrix = index % matrices_per_layer();
      items += size_t(rows(earlier_matrix)) * columns(earlier_layer, earlier_matrix);
    }
    return items * item_bytes();
  }

  size_t bias_offset(int layer, int matrix) const {
    return matrix_offset(layers, 0) + size_t(layer * 2 * gates + matrix) * hidden_size * item_bytes();
  }
};

int gates_of(int cell) {
  if (cell == kLstm) return 4;
  return cell == kGru ? 3 : 1;
}

// Tensor descriptors are the real library's, which needs no device for them.
void describe_matrix(Descriptor tensor, int data_type, int rows, int columns) {
  using Describe = int (*)(Descriptor, int data_type, int rank, const int* sizes, const int* strides);
  auto describe = reinterpret_cast<Describe>(dlsym(dlopen("libcudnn.so.9", RTLD_LAZY), "cudnnSetTensorNdDescriptor"));
  const int sizes[] = {1, rows, columns};
  const int strides[] = {rows * columns, columns, 1};
  describe(tensor, data_type, 3, sizes, strides);
}

}  // namespace

#define KERNEL(name, duration_ns) \
  EXPORT int name(Handle* handle) { return sim::launch_library_kernel(handle->stream, "sim_" #name, duration_ns); }

EXPORT int cudnnCreate(Handle** handle) { return sim::answer(handle, new Handle); }
EXPORT int cudnnSetStream(Handle* handle, void* stream) { return sim::answer(&handle->stream, stream); }
EXPORT int cudnnGetStream(Handle* handle, void** stream) { return sim::answer(stream, handle->stream); }

// Graphs. Each has one engine.

KERNEL(cudnnBackendExecute, kGraphNs)
DOES_NOTHING(cudnnBackendSetAttribute)
DOES_NOTHING(cudnnBackendFinalize)
EXPORT int cudnnBackendCreateDescriptor(Mode, char** descriptor) { return sim::answer(descriptor, new char); }

EXPORT int cudnnBackendDestroyDescriptor(char* descriptor) {
  delete descriptor;
  return sim::kSuccess;
}

// Every integer is 0 but the count of engines, and every list is empty but those that lead to the engine.
EXPORT int cudnnBackendGetAttribute(Descriptor, int attribute, int type, int64_t wanted, int64_t* count, void* values) {
  bool is_integer = type == kInt64 || type == kInt32;
  bool leads_to_engine = attribute == kHeuristicResults || attribute == kEngineOfConfiguration;
  if (count) *count = is_integer || leads_to_engine ? 1 : 0;
  if (!values || wanted == 0) return sim::kSuccess;
  if (type == kInt32) *static_cast<int32_t*>(values) = 0;
  if (type == kInt64) *static_cast<int64_t*>(values) = attribute == kEngineCount ? 1 : 0;
  return sim::kSuccess;
}

// Batch normalisation

KERNEL(cudnnBatchNormalizationForwardTrainingEx, kBatchNormNs)
KERNEL(cudnnBatchNormalizationForwardInference, kBatchNormNs)
KERNEL(cudnnBatchNormalizationBackwardEx, kBatchNormNs)

EXPORT int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Handle*, Mode, Mode, Descriptor, Descriptor,
                                                                    Descriptor, Descriptor, Descriptor, size_t* bytes) {
  return sim::answer(bytes, 0);
}

EXPORT int cudnnGetBatchNormalizationBackwardExWorkspaceSize(Handle*, Mode, Mode, Descriptor, Descriptor, Descriptor,
                                                             Descriptor, Descriptor, Descriptor, Descriptor,
                                                             size_t* bytes) {
  return sim::answer(bytes, 0);
}

EXPORT int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Handle*, Mode, Mode, Descriptor, Descriptor,
                                                                size_t* bytes) {
  return sim::answer(bytes, 0);
}

// Recurrent layers

KERNEL(cudnnRNNForward, kGraphNs)
KERNEL(cudnnRNNBackwardData_v8, kGraphNs)
KERNEL(cudnnRNNBackwardWeights_v8, kGraphNs)
DOES_NOTHING(cudnnSetDropoutDescriptor)
DOES_NOTHING(cudnnRestoreDropoutDescriptor)
EXPORT int cudnnDropoutGetStatesSize(Handle*, size_t* bytes) { return sim::answer(bytes, kStateBytes); }
EXPORT int cudnnCreateRNNDescriptor(Rnn** rnn) { return sim::answer(rnn, new Rnn); }

EXPORT int cudnnDestroyRNNDescriptor(Rnn* rnn) {
  delete rnn;
  return sim::kSuccess;
}

EXPORT int cudnnSetRNNDescriptor_v8(Rnn* rnn, Mode /*algorithm*/, int cell, Mode /*bias*/, int bidirectional,
                                    Mode /*input*/, int data_type, Mode /*precision*/, Mode /*math*/, int input_size,
                                    int hidden_size, int output_size, int depth) {
  int directions = bidirectional ? 2 : 1;
  *rnn = {gates_of(cell), directions, data_type, input_size, hidden_size, output_size, depth * directions};
  return sim::kSuccess;
}

EXPORT int cudnnGetRNNWeightSpaceSize(Handle*, Rnn* rnn, size_t* bytes) {
  return sim::answer(bytes, rnn->bias_offset(rnn->layers, 0));
}

EXPORT int cudnnGetRNNTempSpaceSizes(Handle*, Rnn*, Mode, Descriptor, size_t* work_bytes, size_t* reserve_bytes) {
  *work_bytes = 0;
  if (reserve_bytes) *reserve_bytes = kStateBytes;
  return sim::kSuccess;
}

EXPORT int cudnnGetRNNWeightParams(Handle*, Rnn* rnn, int layer, size_t /*bytes*/, char* space, int matrix,
                                   Descriptor weight, char** weight_at, Descriptor bias, char** bias_at) {
  if (weight) describe_matrix(weight, rnn->data_type, rnn->rows(matrix), rnn->columns(layer, matrix));
  if (bias) describe_matrix(bias, rnn->data_type, rnn->rows(matrix), 1);
  if (weight_at) *weight_at = space + rnn->matrix_offset(layer, matrix);
  if (bias_at) *bias_at = space + rnn->bias_offset(layer, matrix);
  return sim::kSuccess;
}
