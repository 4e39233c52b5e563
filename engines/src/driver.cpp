#include "driver.hpp"

#include <dlfcn.h>

namespace pidnet::cuda {

void* find(const char* name) {
  constexpr int api_version = 12000;  // the functions that are used have not changed since
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library)
    throw Error("a plan needs an NVIDIA GPU, and no driver is installed (libcuda.so.1); on this "
                "machine, open the ONNX file or a CPU engine");
  const auto get = reinterpret_cast<decltype(&cuGetProcAddress)>(dlsym(library, "cuGetProcAddress_v2"));
  void* function = nullptr;
  if (!get || get(name, &function, api_version, CU_GET_PROC_ADDRESS_DEFAULT, nullptr) || !function)
    throw Error(std::string("the NVIDIA driver lacks ") + name + "; install one for CUDA 12 or later");
  return function;
}

void check(CUresult result, const char* name) {
  if (result == CUDA_SUCCESS) return;
  if (result == CUDA_ERROR_OUT_OF_MEMORY)
    throw OutOfMemory("the GPU is out of memory; free some, or use a smaller size");
  if (result == CUDA_ERROR_NO_DEVICE)
    throw Error("a plan needs an NVIDIA GPU, and the driver finds none; check nvidia-smi");
  const char* reason = "an unknown error";
  CU_QUIETLY(cuGetErrorName, result, &reason);
  throw Error(std::string(name) + " failed with " + (reason ? reason : std::to_string(result)));
}

std::string version() {
  int number = 0;
  CU(cuDriverGetVersion, &number);
  return std::to_string(number / 1000) + "." + std::to_string(number % 1000 / 10);
}

Gpu::Gpu(int index) {
  int count = 0;
  CU(cuInit, 0);
  CU(cuDeviceGetCount, &count);
  if (index < 0 || index >= count)
    throw Error("there is no GPU " + std::to_string(index) + "; this machine has " +
                std::to_string(count) + ", numbered from 0");
  CUdevice device;
  CU(cuDeviceGet, &device, index);
  CU(cuDevicePrimaryCtxRetain, &context_, device);
}

Owned<CUcontext> Gpu::current() const {
  CU(cuCtxPushCurrent, context_);
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  CU_QUIETLY(cuThreadExchangeStreamCaptureMode, &mode);
  return {context_, [mode](CUcontext popped) mutable {
            CU_QUIETLY(cuThreadExchangeStreamCaptureMode, &mode);
            CU_QUIETLY(cuCtxPopCurrent, &popped);
          }};
}

unsigned char* Buffer::reserve(std::size_t size) {
  if (size <= size_) return memory_.get();
  memory_.reset(), size_ = 0;
  if (place_ == pinned) {
    void* start;
    CU(cuMemHostAlloc, &start, size, CU_MEMHOSTALLOC_DEVICEMAP);
    memory_ = gpu_.own(static_cast<unsigned char*>(start), [](void* p) { CU_QUIETLY(cuMemFreeHost, p); });
  } else {
    CUdeviceptr start;
    CU(cuMemAlloc, &start, size);
    memory_ = gpu_.own(reinterpret_cast<unsigned char*>(start), [](void* p) { CU_QUIETLY(cuMemFree, address(p)); });
  }
  size_ = size;
  return memory_.get();
}

}  // namespace pidnet::cuda
