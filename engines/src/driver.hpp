// The CUDA driver, loaded on first use so that the library also starts where there is none.
#pragma once

#include <cuda.h>

#include <functional>
#include <memory>
#include <string>
#include <type_traits>

#include "pidnet/segmenter.hpp"

namespace pidnet::cuda {

struct OutOfMemory : Error {
  using Error::Error;
};

void* find(const char* name);
void check(CUresult result, const char* name);

// The newest CUDA release that the driver supports, such as "12.6".
std::string version();

// A driver function by its public name; cuda.h maps that to the right version's type.
#define CU_FUNCTION(name, text)                                                                 \
  ([] {                                                                                         \
    static const auto function = reinterpret_cast<decltype(&name)>(::pidnet::cuda::find(text)); \
    return function;                                                                            \
  }())
#define CU(name, ...) ::pidnet::cuda::check(CU_FUNCTION(name, #name)(__VA_ARGS__), #name)
// For clean-up, which has nobody to report to.
#define CU_QUIETLY(name, ...) static_cast<void>(CU_FUNCTION(name, #name)(__VA_ARGS__))

// Owns a handle or an address, and releases it in its GPU's context.
template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, std::function<void(Handle)>>;

// A GPU's primary context, which TensorRT and the CUDA runtime use too. Held for the process's life.
class Gpu {
 public:
  explicit Gpu(int index);

  // Makes the context current on this thread for as long as the result lives. Meanwhile the thread
  // is in the relaxed capture mode, so its allocations and waits do not break another's capture.
  [[nodiscard]] Owned<CUcontext> current() const;

  template <typename Handle, typename Release>
  Owned<Handle> own(Handle handle, Release release) const {
    return {handle, [context = context_, release](Handle owned) {
              CU_QUIETLY(cuCtxPushCurrent, context);
              CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
              CU_QUIETLY(cuThreadExchangeStreamCaptureMode, &mode);
              release(owned);
              CU_QUIETLY(cuThreadExchangeStreamCaptureMode, &mode);
              CUcontext popped;
              CU_QUIETLY(cuCtxPopCurrent, &popped);
            }};
  }

 private:
  CUcontext context_;
};

// Memory that only grows. Its contents are lost when it does.
class Buffer {
 public:
  enum Place { device, pinned };
  Buffer(Gpu gpu, Place place) : gpu_(gpu), place_(place) {}
  unsigned char* reserve(std::size_t size);

 private:
  Gpu gpu_;
  Place place_;
  std::size_t size_ = 0;
  Owned<unsigned char*> memory_;
};

inline CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace pidnet::cuda
