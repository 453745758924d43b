/* libcudart and libcublas on the CPU, under NVIDIA's own prototypes. It really multiplies, refuses
 * what the real ones refuse, and keeps a clock that advances as an H100's would.
 *
 * MOCK_CUDA holds words such as GPU-3:slow, or *:hang for every GPU. MOCK_DRIVER is the driver's
 * CUDA version, and MOCK_MAJOR the GPU's generation.
 */
#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct CUevent_st { double when; };
struct cublasContext { long products; };

static struct { const char *start; size_t size; int on_device; } blocks[16];
static int block_count;
static double now;

static int setting(const char *name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

static int has(const char *fault) {
  const char *faults = getenv("MOCK_CUDA"), *gpu = getenv("CUDA_VISIBLE_DEVICES");
  char own[128], all[128];
  snprintf(own, sizeof own, "%s:%s ", gpu ? gpu : "", fault);
  snprintf(all, sizeof all, "*:%s ", fault);
  return faults && (strstr(faults, own) || strstr(faults, all));
}

/* 1 in the GPU's memory, 0 in the host's, and -1 where it runs past the end of a block. */
static int place(const void *pointer, size_t size) {
  const char *at = pointer;
  for (int n = 0; n < block_count; n++)
    if (at >= blocks[n].start && at < blocks[n].start + blocks[n].size)
      return at + size <= blocks[n].start + blocks[n].size ? blocks[n].on_device : -1;
  return 0;
}

static cudaError_t allocate(void **pointer, size_t size, int on_device) {
  if (has("full")) return cudaErrorMemoryAllocation;
  /* New memory differs from GPU to GPU, so that reading it unwritten would lose the vote. */
  *pointer = memset(malloc(size), getpid(), size);
  blocks[block_count].start = *pointer;
  blocks[block_count].size = size;
  blocks[block_count++].on_device = on_device;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **pointer, size_t size) { return allocate(pointer, size, 1); }
cudaError_t cudaMallocHost(void **pointer, size_t size) { return allocate(pointer, size, 0); }
cudaError_t cudaRuntimeGetVersion(int *version) { *version = RUNTIME; return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) {
  *version = setting("MOCK_DRIVER", 13020);
  return cudaSuccess;
}

const char *cudaGetErrorName(cudaError_t error) {
  return error == cudaErrorMemoryAllocation   ? "cudaErrorMemoryAllocation"
         : error == cudaErrorECCUncorrectable ? "cudaErrorECCUncorrectable"
                                              : "cudaErrorInvalidValue";
}
const char *cudaGetErrorString(cudaError_t error) { return "as the mock was told"; }
const char *cublasGetStatusName(cublasStatus_t status) {
  return status == CUBLAS_STATUS_ARCH_MISMATCH ? "CUBLAS_STATUS_ARCH_MISMATCH" : "another status";
}

cudaError_t cudaSetDevice(int device) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  puts("a library's own chatter");
  fflush(stdout);
  if (has("stuck")) pause();
  if (RUNTIME / 1000 > setting("MOCK_DRIVER", 13020) / 1000) return cudaErrorInsufficientDriver;
  return device || !visible || strncmp(visible, "GPU-", 4) ? cudaErrorInvalidDevice : cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  if (attribute == cudaDevAttrMultiProcessorCount) *value = 132;
  else if (attribute == cudaDevAttrComputeCapabilityMajor) *value = setting("MOCK_MAJOR", 9);
  else return cudaErrorInvalidValue;
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  int within = kind == cudaMemcpyDeviceToDevice;
  if (place(to, size) != (within || kind == cudaMemcpyHostToDevice) ||
      place(from, size) != (within || kind == cudaMemcpyDeviceToHost))
    return cudaErrorInvalidValue;
  if (within && has("ecc")) return cudaErrorECCUncorrectable;
  memcpy(to, from, size);
  if (within && has("stuck-bit")) memset((char *)to + 5, 0, 1);
  if (within) now += 2 * size / (has("slow-hbm") ? 0.75 * 2900e9 : 2900e9);
  else now += size / (has("slow-link") ? 7e9 : 14e9);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return stream ? cudaErrorInvalidValue : cudaMemcpy(to, from, size, kind);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned int flags) {
  *event = calloc(1, sizeof **event);
  return flags == cudaEventBlockingSync ? cudaSuccess : cudaErrorInvalidValue;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->when = now;
  return stream ? cudaErrorInvalidValue : cudaSuccess;
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return cudaSuccess; }
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = 1000 * (end->when - start->when);
  return cudaSuccess;
}

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
  /* CUDA 13 dropped Volta. */
  if (RUNTIME >= 13000 && setting("MOCK_MAJOR", 9) < 8) return CUBLAS_STATUS_ARCH_MISMATCH;
  *handle = calloc(1, sizeof **handle);
  return CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasGetVersion(cublasHandle_t handle, int *version) {
  *version = 10 * RUNTIME;
  return handle ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_INITIALIZED;
}

static size_t width(cudaDataType type) { return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2; }

typedef union { float real; uint32_t bits; } single;

static double get(const void *matrix, cudaDataType type, size_t at) {
  if (type == CUDA_R_64F) return ((const double *)matrix)[at];
  if (type == CUDA_R_32F) return ((const float *)matrix)[at];
  if (type == CUDA_R_16F) return ((const _Float16 *)matrix)[at];
  return (single){.bits = (uint32_t)((const uint16_t *)matrix)[at] << 16}.real;
}

static void put(void *matrix, cudaDataType type, size_t at, double value) {
  if (type == CUDA_R_64F) ((double *)matrix)[at] = value;
  else if (type == CUDA_R_32F) ((float *)matrix)[at] = value;
  else if (type == CUDA_R_16F) ((_Float16 *)matrix)[at] = value;
  else ((uint16_t *)matrix)[at] = ((single){.real = value}.bits + 0x8000) >> 16;
}

/* The real-valued rows of the table for cublasGemmEx in NVIDIA's cuBLAS guide. */
static int supported(cudaDataType in, cudaDataType out, cublasComputeType_t compute) {
  if (setting("MOCK_MAJOR", 9) < 8 && (in == CUDA_R_16BF || compute == CUBLAS_COMPUTE_32F_FAST_TF32))
    return 0;
  if (compute == CUBLAS_COMPUTE_64F) return in == CUDA_R_64F && out == in;
  if (compute == CUBLAS_COMPUTE_32F_FAST_TF32) return in == CUDA_R_32F && out == in;
  return compute == CUBLAS_COMPUTE_32F && (out == in || out == CUDA_R_32F) &&
         (in == CUDA_R_16F || in == CUDA_R_16BF || in == CUDA_R_32F);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa,
                            cublasOperation_t transb, int m, int n, int k, const void *alpha,
                            const void *a, cudaDataType a_type, int lda, const void *b,
                            cudaDataType b_type, int ldb, const void *beta, void *c,
                            cudaDataType c_type, int ldc, cublasComputeType_t compute,
                            cublasGemmAlgo_t algorithm) {
  if (a_type != b_type || !supported(a_type, c_type, compute) || algorithm != CUBLAS_GEMM_DEFAULT ||
      transa != CUBLAS_OP_T || transb != CUBLAS_OP_N)
    return CUBLAS_STATUS_NOT_SUPPORTED;
  if (lda < k || ldb < k || ldc < m || place(alpha, 1) || place(beta, 1) ||
      place(a, width(a_type) * lda * m) != 1 || place(b, width(b_type) * ldb * n) != 1 ||
      place(c, width(c_type) * ldc * n) != 1)
    return CUBLAS_STATUS_INVALID_VALUE;
  cudaDataType scalar = compute == CUBLAS_COMPUTE_64F ? CUDA_R_64F : CUDA_R_32F;
  double scale = get(alpha, scalar, 0), keep = get(beta, scalar, 0);
  if (scale != 1 || (keep != 0 && keep != -1)) return CUBLAS_STATUS_INVALID_VALUE;
  for (int column = 0; column < n; column++)
    for (int row = 0; row < m; row++) {
      size_t at = (size_t)column * ldc + row;
      double sum = keep ? keep * get(c, c_type, at) : 0;
      for (int i = 0; i < k; i++)
        sum += get(a, a_type, (size_t)row * lda + i) * get(b, b_type, (size_t)column * ldb + i);
      put(c, c_type, at, sum);
      /* One infinity or NaN would hide every error in its element. */
      if (!isfinite(get(c, c_type, at))) return CUBLAS_STATUS_EXECUTION_FAILED;
    }
  /* The hundredth product is in the middle of the load's first batch. */
  if (++handle->products == 100) {
    if (has("crash")) { fputs("the mock gives up\n", stderr); raise(SIGSEGV); }
    if (has("hang")) pause();
    if (has("one-slip")) put(c, c_type, 3, get(c, c_type, 3) + 1);
  }
  if (has("last-bit") && c_type == CUDA_R_64F) *(char *)c ^= 1;
  double speed = has("slow") || (has("fades") && handle->products > 300) ? 0.8 * 700e12 : 700e12;
  now += 2.0 * m * n * k / speed;
  return CUBLAS_STATUS_SUCCESS;
}
