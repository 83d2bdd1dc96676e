// A stand-in for the CUDA runtime, which the `cuda` backend's extension is linked against. Like the real one, it takes
// the kernels that nvcc's host code registers, and hands them to the driver.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>
#include <map>

namespace {

// As in fatbinary_section.h. The image is not compressed, so its PTX is plain text.
struct Wrapper {
  int magic, version;
  const char *image;
};

struct Kernel {
  const char *ptx, *name;
  CUfunction function;
};

std::map<const void *, Kernel> &kernels() {
  static std::map<const void *, Kernel> registered;
  return registered;
}

cudaError_t find(const void *stub, CUfunction &function) {
  Kernel &kernel = kernels().at(stub);
  CUmodule module;
  if (!kernel.function)
    if (cuModuleLoadData(&module, kernel.ptx) || cuModuleGetFunction(&kernel.function, module, kernel.name))
      return cudaErrorInvalidPtx;
  function = kernel.function;
  return cudaSuccess;
}

} // namespace

extern "C" {

const char *__cudaRegisterFatBinary(const Wrapper *wrapper) {
  const char *text = wrapper->image;
  while (strncmp(text, ".version", 8))
    ++text;
  return text;
}

void __cudaRegisterFunction(const char *ptx, const void *stub, char *, const char *name) {
  kernels()[stub] = {ptx, name, nullptr};
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}
void __cudaInitModule() {}

// nvcc's code for <<<...>>> refers to these. Kernels here are launched with cudaLaunchKernelEx.
int __cudaPopCallConfiguration() { return cudaErrorNotSupported; }
int __cudaGetKernel() { return cudaErrorNotSupported; }
int __cudaLaunchKernel() { return cudaErrorNotSupported; }
cudaError_t cudaLaunchKernel(const void *, dim3, dim3, void **, size_t, cudaStream_t) { return cudaErrorNotSupported; }

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *given, const void *stub, void **parameters) {
  const dim3 grid = given->gridDim, block = given->blockDim;
  const CUlaunchConfig config = {grid.x,
                                 grid.y,
                                 grid.z,
                                 block.x,
                                 block.y,
                                 block.z,
                                 unsigned(given->dynamicSmemBytes),
                                 given->stream,
                                 reinterpret_cast<CUlaunchAttribute *>(given->attrs),
                                 given->numAttrs};
  CUfunction function;
  const cudaError_t status = find(stub, function);
  return status ? status : cudaError_t(cuLaunchKernelEx(&config, function, parameters, nullptr));
}

cudaError_t cudaFuncSetAttribute(const void *stub, cudaFuncAttribute which, int value) {
  CUfunction function;
  const cudaError_t status = find(stub, function);
  return status ? status : cudaError_t(cuFuncSetAttribute(function, CUfunction_attribute(which), value));
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *stub) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = atoi(strstr(kernels().at(stub).ptx, "sm_") + 3);
  CUfunction function;
  return find(stub, function);
}

// One CTA fits each processor, and a cluster may take any of them.
cudaError_t cudaOccupancyMaxActiveClusters(int *count, const void *, const cudaLaunchConfig_t *given) {
  const auto &cluster = given->attrs->val.clusterDim;
  const cudaError_t status = cudaDeviceGetAttribute(count, cudaDevAttrMultiProcessorCount, 0);
  *count /= cluster.x * cluster.y * cluster.z;
  return status;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int device) {
  return cudaError_t(cuDeviceGetAttribute(value, CUdevice_attribute(which), device));
}

const char *cudaGetErrorString(cudaError_t status) {
  const char *text;
  cuGetErrorString(CUresult(status), &text);
  return text;
}

cudaError_t cudaGetDevice(int *device) { return cudaError_t(cuCtxGetDevice(device)); }
// A CPU tensor's device has no index, so any is taken.
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
}
