#include "gpu.hpp"

#include <algorithm>
#include <cstring>
#include <iostream>

#include "pipeline_ptx.hpp"

namespace pidnet {
namespace {

using cuda::address;
using cuda::Buffer;

constexpr std::size_t kept_sizes = 4, most_copiers = 4;
constexpr int block_width = 32, block_height = 8;

// One thread's copy to or from pinned memory would be slower than the bus.
void copy_rows(const std::uint8_t* from, std::size_t stride, std::uint8_t* to, std::size_t row,
               int rows, Workers& workers) {
  workers.run(std::min(row * rows >> 20, most_copiers), [&](int part, int parts) {
    for (int y = rows * part / parts; y < rows * (part + 1) / parts; ++y)
      std::memcpy(to + y * row, from + y * stride, row);
  });
}

}  // namespace

GpuEngine::GpuEngine(Card model, int device)
    : gpu_(device), device_(device),
      host_image_(gpu_, Buffer::pinned), host_mask_(gpu_, Buffer::pinned), flag_(gpu_, Buffer::pinned),
      image_(gpu_, Buffer::device), winners_(gpu_, Buffer::device), mask_(gpu_, Buffer::device) {
  card = std::move(model);
  precision = card.precision;
  const auto current = gpu_.current();
  CUmodule module;
  CU(cuModuleLoadData, &module, pipeline_ptx);
  module_ = gpu_.own(module, [](CUmodule m) { CU_QUIETLY(cuModuleUnload, m); });
  CUstream stream;
  CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  stream_ = gpu_.own(stream, [](CUstream s) { CU_QUIETLY(cuStreamDestroy, s); });
  CUevent event;
  CU(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
  event_ = gpu_.own(event, [](CUevent e) { CU_QUIETLY(cuEventDestroy, e); });
  failed_ = reinterpret_cast<int*>(flag_.reserve(sizeof(int)));
}

void GpuEngine::segment(const Image& image, std::uint8_t* mask) {
  const auto current = gpu_.current();
  retry_with_more_memory([&] { segment_once(image, mask); });
}

void GpuEngine::segment_once(const Image& image, std::uint8_t* mask) {
  const Size size{image.height, image.width};
  const std::size_t row = std::size_t(3) * size.width, bytes = 3 * size.pixels();
  const Lane& lane = lane_for(image);
  const bool same = size == lane.binding.size, direct = same && image.order == Order::rgb;
  const bool plan_masks = same && card.output == "mask";
  auto* staged = host_image_.reserve(bytes);
  auto* result = host_mask_.reserve(size.pixels());
  auto* upload = direct ? static_cast<std::uint8_t*>(lane.binding.image) : image_.reserve(bytes);
  auto* download = plan_masks ? lane.binding.other : mask_.reserve(size.pixels());

  copy_rows(image.data, image.stride, staged, row, size.height, copiers_);
  wait_for([&] {
    CU(cuMemcpyHtoDAsync, address(upload), staged, bytes, stream_.get());
    if (!direct) queue_resize({upload, size.height, size.width, row, image.order}, lane);
    queue_network(lane);
    if (!plan_masks) queue_mask(lane, static_cast<std::uint8_t*>(download), size);
    CU(cuMemcpyDtoHAsync, result, address(download), size.pixels(), stream_.get());
  });
  copy_rows(result, size.width, mask, size.width, size.height, copiers_);
}

void GpuEngine::segment_on_device(const Image& image, std::uint8_t* mask, void* stream) {
  const auto current = gpu_.current();
  for (const void* pointer : {static_cast<const void*>(image.data), static_cast<const void*>(mask)}) {
    int owner = -1;  // stays so for ordinary host memory
    CU_QUIETLY(cuPointerGetAttribute, &owner, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address(pointer));
    if (owner != device_)
      throw Error("predict_on_device takes GPU memory on device " + std::to_string(device_) +
                  " for the image and the mask; set Options::device, or use predict()");
  }
  retry_with_more_memory([&] {
    const Lane& lane = lane_for(image);
    wait_for([&] {
      CU(cuEventRecord, event_.get(), static_cast<CUstream>(stream));
      CU(cuStreamWaitEvent, stream_.get(), event_.get(), 0);
      queue_resize(image, lane);
      queue_network(lane);
      queue_mask(lane, mask, {image.height, image.width});
    });
  });
}

// No call is under way, so every lane and every scratch buffer on the device can go.
void GpuEngine::retry_with_more_memory(const std::function<void()>& attempt) try {
  attempt();
} catch (const cuda::OutOfMemory&) {
  lanes_.clear();
  for (Buffer* scratch : {&image_, &winners_, &mask_}) *scratch = Buffer(gpu_, Buffer::device);
  attempt();
}

GpuEngine::Lane& GpuEngine::lane_for(const Image& image) {
  const Size size = input_size(image);
  const auto found = std::find_if(lanes_.begin(), lanes_.end(),
                                  [&](const Lane& lane) { return lane.binding.size == size; });
  if (found != lanes_.end()) {
    lanes_.splice(lanes_.begin(), lanes_, found);
    return lanes_.front();
  }
  const auto &low = card.plan->minimum, &high = card.plan->maximum;
  if (size.height < low[1] || size.height > high[1] || size.width < low[2] || size.width > high[2])
    throw Error("the image is " + size.text() + ", and this plan takes " + Size{low[1], low[2]}.text() +
                " to " + Size{high[1], high[2]}.text() + "; build it with a wider --min-shape and --max-shape");
  if (lanes_.size() == kept_sizes) lanes_.pop_back();
  return lanes_.emplace_front(new_lane(size));
}

GpuEngine::Lane GpuEngine::new_lane(Size size) {
  Lane lane;
  const int batch = card.plan->minimum[0];
  const auto allocate = [&](std::size_t bytes) {
    return lane.memory.emplace_back(gpu_, Buffer::device).reserve(batch * bytes);
  };
  const std::size_t scores = sizeof(float) * card.classes.size();
  const std::size_t other = card.output == "mask" ? 1 : card.output == "logits" ? 0 : scores;
  lane.binding = {batch, size, allocate(3 * size.pixels()), allocate(scores * size.of_logits().pixels()),
                  allocate(other * size.pixels())};
  winners_.reserve(size.of_logits().pixels());
  lane.network = bind(lane.binding, stream_.get());
  wait_for([&] {  // the first run sets up what a capture cannot
    CU(cuMemsetD8Async, address(lane.binding.image), 0, batch * 3 * size.pixels(), stream_.get());
    lane.network();
  });
  try {
    if (!captures_itself_) lane.graph = capture(lane.network);
  } catch (const Error& error) {
    std::clog << "pidnet: capturing a CUDA graph failed (" << error.what() << "), so " << size.text()
              << " runs without one, which is slower. A capture fails if another thread synchronises"
                 " the whole GPU meanwhile\n";
  }
  return lane;
}

cuda::Owned<CUgraphExec> GpuEngine::capture(const std::function<void()>& queue) {
  CUgraph graph = nullptr;
  CU(cuStreamBeginCapture, stream_.get(), CU_STREAM_CAPTURE_MODE_RELAXED);
  try {
    queue();
  } catch (...) {
    CU_QUIETLY(cuStreamEndCapture, stream_.get(), &graph);
    if (graph) CU_QUIETLY(cuGraphDestroy, graph);
    throw;
  }
  CU(cuStreamEndCapture, stream_.get(), &graph);
  const auto captured = gpu_.own(graph, [](CUgraph g) { CU_QUIETLY(cuGraphDestroy, g); });
  CUgraphExec ready;
  CU(cuGraphInstantiateWithFlags, &ready, graph, 0);
  return gpu_.own(ready, [](CUgraphExec g) { CU_QUIETLY(cuGraphExecDestroy, g); });
}

template <typename... Arguments>
void GpuEngine::launch(const char* kernel, Size size, Arguments... arguments) {
  CUfunction function;
  CU(cuModuleGetFunction, &function, module_.get(), kernel);
  void* pointers[] = {&arguments...};
  CU(cuLaunchKernel, function, (size.width + block_width - 1) / block_width,
     (size.height + block_height - 1) / block_height, 1, block_width, block_height, 1, 0,
     stream_.get(), pointers, nullptr);
}

void GpuEngine::queue_resize(const Image& image, const Lane& lane) {
  const bool bgr = image.order == Order::bgr;
  const Size size = lane.binding.size;
  launch("resize", size, image.data + (bgr ? 2 : 0), image.height, image.width,
         static_cast<long long>(image.stride), 3LL, bgr ? -1LL : 1LL, lane.binding.image, size.height,
         size.width);
}

void GpuEngine::queue_network(const Lane& lane) {
  const Size small = lane.binding.size.of_logits();
  if (lane.graph) CU(cuGraphLaunch, lane.graph.get(), stream_.get());
  else lane.network();
  launch("winners", small, lane.binding.logits, int(card.classes.size()), small.height, small.width,
         winners_.reserve(0), failed_);
}

void GpuEngine::queue_mask(const Lane& lane, std::uint8_t* mask, Size size) {
  const Size small = lane.binding.size.of_logits();
  launch("mask", size, lane.binding.logits, winners_.reserve(0), int(card.classes.size()),
         small.height, small.width, mask, size.height, size.width);
}

// The stream is idle between calls, even after a failure, so any buffer may then be freed.
void GpuEngine::wait_for(const std::function<void()>& queue) {
  *failed_ = 0;
  try {
    queue();
  } catch (...) {
    CU_QUIETLY(cuStreamSynchronize, stream_.get());
    throw;
  }
  CU(cuStreamSynchronize, stream_.get());
  if (*failed_) throw Error(not_finite);
}

}  // namespace pidnet
