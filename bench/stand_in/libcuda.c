// The part of CUDA's driver API that Triton calls. It describes an H100, refuses the launches that one would
// refuse for their shape, and runs nothing. cuda.h is the one that comes with Triton.

#include <stdlib.h>

#include "cuda.h"

enum {
  MAX_THREADS = 1024,
  MAX_GRID_YZ = 65535,
  DEFAULT_SHARED = 48 * 1024, // what a function may use without asking for more
  MAX_SHARED = 227 * 1024,
};

// A module holds one function, so this stands for both.
struct CUfunc_st {
  unsigned shared_limit;
};

// `shape` is the grid, the block and the bytes of shared memory. `parameters` is valid during the call only.
typedef void (*Observer)(CUfunction function, const unsigned shape[7], CUstream stream, void **parameters);

static Observer observer;
static struct CUctx_st {
  char unused;
} context;

void stand_in_observe(Observer callback) { observer = callback; }

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters, void **extra) {
  if (!function)
    return CUDA_ERROR_INVALID_HANDLE;
  if (c->gridDimY > MAX_GRID_YZ || c->gridDimZ > MAX_GRID_YZ ||
      c->blockDimX * c->blockDimY * c->blockDimZ > MAX_THREADS || c->sharedMemBytes > function->shared_limit)
    return CUDA_ERROR_INVALID_VALUE;
  if (observer) {
    const unsigned shape[7] = {c->gridDimX,  c->gridDimY,  c->gridDimZ,      c->blockDimX,
                               c->blockDimY, c->blockDimZ, c->sharedMemBytes};
    observer(function, shape, c->hStream, parameters);
  }
  return CUDA_SUCCESS;
}

// Every address counts as device memory.
CUresult cuPointerGetAttribute(void *answer, CUpointer_attribute attribute, CUdeviceptr pointer) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
    return CUDA_ERROR_NOT_SUPPORTED;
  *(CUdeviceptr *)answer = pointer;
  return CUDA_SUCCESS;
}

// Modules and functions

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  CUfunction function = malloc(sizeof *function);
  if (!function)
    return CUDA_ERROR_OUT_OF_MEMORY;
  function->shared_limit = DEFAULT_SHARED;
  *module = (CUmodule)function;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  free(module);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *answer, CUfunction_attribute attribute, CUfunction function) {
  *answer = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MAX_THREADS : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > MAX_SHARED)
    return CUDA_ERROR_INVALID_VALUE;
  function->shared_limit = value;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }

// The one device, and its context

CUresult cuDeviceGetAttribute(int *answer, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *answer = 9; break;
  case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *answer = 132; break;
  case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *answer = 32; break;
  case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: *answer = 65536; break;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *answer = MAX_SHARED; break;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: *answer = MAX_SHARED + 1024; break;
  default: *answer = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = 0;
  return ordinal == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuCtxGetCurrent(CUcontext *current) {
  *current = &context;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_NOT_SUPPORTED ? "the stand-in driver lacks this call" : "invalid argument";
  return CUDA_SUCCESS;
}

// Triton links these, but no launch needs them.

CUresult cuCtxGetDevice(CUdevice *device) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetCurrent(CUcontext current) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *primary, CUdevice device) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDriverGetVersion(int *version) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { return CUDA_ERROR_NOT_SUPPORTED; }
