// cuBLAS and cuBLASLt. A matmul is one kernel, whose time follows from its FLOPs.
#include "device.h"

namespace {

constexpr int64_t kMatmulLatencyNs = 2000;
constexpr double kFlopsPerNs = 500e3;    // 500 TFLOP/s
constexpr int kBatchCountAttribute = 5;  // CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT
constexpr int kDefaultMode = 0;

// Parameters that are not read.
using Operation = int;
using DataType = int;
using Leading = int;
using Stride = int64_t;
using Scalar = const void*;
using Matrix = const void*;
using Descriptor = const void*;

struct Handle {
  void* stream = nullptr;
};

struct Layout {
  uint64_t rows;
  uint64_t columns;
  int32_t batch = 1;
};

char descriptor;  // its address stands for every description and preference

int matmul(void* stream, double multiply_adds) {
  return sim::launch_library_kernel(stream, "sim_gemm", kMatmulLatencyNs + 2 * multiply_adds / kFlopsPerNs);
}

}  // namespace

#define GEMM(name)                                                             \
  EXPORT int name(Handle* handle, Operation, Operation, int m, int n, int k) { \
    return matmul(handle->stream, double(m) * n * k);                          \
  }

#define BATCHED_GEMM(name)                                                                                            \
  EXPORT int name(Handle* handle, Operation, Operation, int m, int n, int k, Scalar, Matrix, Leading, Stride, Matrix, \
                  Leading, Stride, Scalar, Matrix, Leading, Stride, int batch) {                                      \
    return matmul(handle->stream, double(m) * n * k * batch);                                                         \
  }

#define VECTOR_KERNEL(name) \
  EXPORT int name(Handle* handle) { return sim::launch_library_kernel(handle->stream, "sim_" #name, sim::kKernelNs); }

// cuBLAS

EXPORT int cublasCreate_v2(Handle** handle) { return sim::answer(handle, new Handle); }
EXPORT int cublasSetStream_v2(Handle* handle, void* stream) { return sim::answer(&handle->stream, stream); }
EXPORT int cublasGetMathMode(Handle*, int* mode) { return sim::answer(mode, kDefaultMode); }
EXPORT int cublasGetPointerMode_v2(Handle*, int* mode) { return sim::answer(mode, kDefaultMode); }
DOES_NOTHING(cublasDestroy_v2)
DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasSetPointerMode_v2)
DOES_NOTHING(cublasSetWorkspace_v2)
DOES_NOTHING(cublasSetSmCountTarget)

GEMM(cublasSgemm_v2)
GEMM(cublasDgemm_v2)
GEMM(cublasSgemmEx)
GEMM(cublasGemmEx)
BATCHED_GEMM(cublasSgemmStridedBatched)
BATCHED_GEMM(cublasDgemmStridedBatched)
VECTOR_KERNEL(cublasSgemv_v2)
VECTOR_KERNEL(cublasDgemv_v2)
VECTOR_KERNEL(cublasSdot_v2)
VECTOR_KERNEL(cublasDdot_v2)
VECTOR_KERNEL(cublasDotEx)

EXPORT int cublasGemmStridedBatchedEx(Handle* handle, Operation, Operation, int m, int n, int k, Scalar, Matrix,
                                      DataType, Leading, Stride, Matrix, DataType, Leading, Stride, Scalar, Matrix,
                                      DataType, Leading, Stride, int batch) {
  return matmul(handle->stream, double(m) * n * k * batch);
}

// cuBLASLt

EXPORT int cublasLtMatmulDescCreate(Descriptor* made) { return sim::answer(made, &descriptor); }
EXPORT int cublasLtMatmulPreferenceCreate(Descriptor* made) { return sim::answer(made, &descriptor); }
DOES_NOTHING(cublasLtMatmulDescDestroy)
DOES_NOTHING(cublasLtMatmulDescSetAttribute)
DOES_NOTHING(cublasLtMatmulPreferenceDestroy)
DOES_NOTHING(cublasLtMatmulPreferenceSetAttribute)

EXPORT int cublasLtMatrixLayoutCreate(Layout** layout, DataType, uint64_t rows, uint64_t columns) {
  return sim::answer(layout, new Layout{rows, columns});
}

EXPORT int cublasLtMatrixLayoutDestroy(Layout* layout) {
  delete layout;
  return sim::kSuccess;
}

EXPORT int cublasLtMatrixLayoutSetAttribute(Layout* layout, int attribute, const int32_t* value) {
  if (attribute == kBatchCountAttribute) layout->batch = *value;
  return sim::kSuccess;
}

EXPORT int cublasLtMatmulAlgoGetHeuristic(Handle*, Descriptor, Layout*, Layout*, Layout*, Layout*, Descriptor,
                                          int /*wanted*/, void* /*results*/, int* found) {
  return sim::answer(found, 1);
}

EXPORT int cublasLtMatmul(Handle*, Descriptor, Scalar, Matrix, Layout* left, Matrix, Layout*, Scalar, Matrix, Layout*,
                          Matrix, Layout* result, Descriptor, void* /*workspace*/, size_t /*bytes*/, void* stream) {
  return matmul(stream, double(left->rows) * left->columns * result->columns * result->batch);
}
