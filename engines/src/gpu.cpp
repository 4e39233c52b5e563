#include "gpu.hpp"

#include <algorithm>
#include <cstring>
#include <iostream>

#include "pipeline_ptx.hpp"

namespace pidnet {
namespace {

using cuda::address;
using cuda::Buffer;

constexpr std::size_t kept_sizes = 4, most_copy_threads = 4;
constexpr int block_width = 32, block_height = 8;

// One thread's copy to or from pinned memory would be slower than the bus.
void copy_rows(const std::uint8_t* from, std::size_t stride, std::uint8_t* to, std::size_t row,
               int rows, Workers& workers) {
  workers.run(std::min(row * rows >> 20, most_copy_threads), [&](int part, int parts) {
    for (int y = rows * part / parts; y < rows * (part + 1) / parts; ++y)
      std::memcpy(to + y * row, from + y * stride, row);
  });
}

}  // namespace

GpuPipeline::GpuPipeline(Card model, int device)
    : Pipeline(0), gpu_(device), device_(device),
      host_image_(gpu_, Buffer::pinned), host_mask_(gpu_, Buffer::pinned),
      host_logits_(gpu_, Buffer::pinned), flag_(gpu_, Buffer::pinned),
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
  not_finite_ = reinterpret_cast<int*>(flag_.reserve(sizeof(int)));
}

void GpuPipeline::segment(const Frame& frame, const Placement& placement, Byte* mask, Location where) {
  const auto current = gpu_.current();
  retry_with_more_memory([&] {
    if (where.on_device) segment_on_device(frame, placement, mask, where.stream);
    else segment_from_host(frame, placement, mask);
  });
}

void GpuPipeline::segment_from_host(Frame frame, const Placement& placement, Byte* mask) {
  const Size size = frame.size;
  std::size_t bytes = 0;
  for (const Plane& plane : frame.planes) bytes += plane.rows * plane.length;
  const Session& session = session_for(placement.input);
  const bool same = size == placement.input, direct = same && frame.order == Order::rgb;
  const bool plan_masks = same && card.output == "mask";
  auto* staged = host_image_.reserve(bytes);
  auto* result = host_mask_.reserve(size.pixels());
  auto* upload = direct ? static_cast<Byte*>(session.binding.image) : image_.reserve(bytes);
  auto* download = plan_masks ? session.binding.other : mask_.reserve(size.pixels());

  std::size_t offset = 0;
  for (Plane& plane : frame.planes) {
    copy_rows(plane.data, plane.stride, staged + offset, plane.length, plane.rows, workers);
    plane.data = upload + offset, plane.stride = plane.length, offset += plane.rows * plane.length;
  }
  run_and_wait([&] {
    CU(cuMemcpyHtoDAsync, address(upload), staged, bytes, stream_.get());
    if (!direct) enqueue_preprocess(frame, placement, session);
    enqueue_network(session);
    if (!mask) return;
    if (!plan_masks) enqueue_mask(session, placement, static_cast<Byte*>(download));
    CU(cuMemcpyDtoHAsync, result, address(download), size.pixels(), stream_.get());
  });
  if (mask) copy_rows(result, size.width, mask, size.width, size.height, workers);
}

void GpuPipeline::segment_on_device(const Frame& frame, const Placement& placement, Byte* mask, void* stream) {
  for (const Plane& plane : frame.planes) check_on_device(plane.data);
  if (mask) check_on_device(mask);
  const Session& session = session_for(placement.input);
  run_and_wait([&] {
    CU(cuEventRecord, event_.get(), static_cast<CUstream>(stream));
    CU(cuStreamWaitEvent, stream_.get(), event_.get(), 0);
    enqueue_preprocess(frame, placement, session);
    enqueue_network(session);
    if (mask) enqueue_mask(session, placement, mask);
  });
}

void GpuPipeline::check_on_device(const void* pointer) const {
  int owner = -1;  // stays so for ordinary host memory
  CU_QUIETLY(cuPointerGetAttribute, &owner, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address(pointer));
  if (owner != device_)
    throw Error("predict_on_device takes GPU memory on device " + std::to_string(device_) +
                " for the image and the mask; set Options::device, or use predict()");
}

Logits GpuPipeline::logits() {
  const auto current = gpu_.current();
  const Binding& latest = sessions_.front().binding;
  const Size small = card.logits_size(latest.size);
  const std::size_t bytes = sizeof(float) * card.classes.size() * small.pixels();
  auto* scores = reinterpret_cast<float*>(host_logits_.reserve(bytes));
  run_and_wait([&] { CU(cuMemcpyDtoHAsync, scores, address(latest.logits), bytes, stream_.get()); });
  return Logits::planar(scores, int(card.classes.size()), small);
}

void GpuPipeline::upload(const std::vector<Byte>& mask, Byte* target) {
  const auto current = gpu_.current();
  check_on_device(target);
  run_and_wait([&] { CU(cuMemcpyHtoDAsync, address(target), mask.data(), mask.size(), stream_.get()); });
}

// No call is in flight, so every session and every scratch buffer on the device can go.
void GpuPipeline::retry_with_more_memory(const std::function<void()>& attempt) try {
  attempt();
} catch (const cuda::OutOfMemory&) {
  sessions_.clear();
  for (Buffer* scratch : {&image_, &winners_, &mask_}) *scratch = Buffer(gpu_, Buffer::device);
  attempt();
}

GpuPipeline::Session& GpuPipeline::session_for(Size size) {
  const auto found = std::find_if(sessions_.begin(), sessions_.end(),
                                  [&](const Session& session) { return session.binding.size == size; });
  if (found != sessions_.end()) {
    sessions_.splice(sessions_.begin(), sessions_, found);
    return sessions_.front();
  }
  const auto &low = card.plan->minimum, &high = card.plan->maximum;
  if (size.height < low[1] || size.height > high[1] || size.width < low[2] || size.width > high[2])
    throw Error("the image is " + size.text() + ", and this plan takes " + Size{low[1], low[2]}.text() +
                " to " + Size{high[1], high[2]}.text() + "; build it with a wider --min-shape and --max-shape");
  if (sessions_.size() == kept_sizes) sessions_.pop_back();
  return sessions_.emplace_front(new_session(size));
}

GpuPipeline::Session GpuPipeline::new_session(Size size) {
  Session session;
  const int batch = card.plan->minimum[0];
  const auto allocate = [&](std::size_t bytes) {
    return session.memory.emplace_back(gpu_, Buffer::device).reserve(batch * bytes);
  };
  const std::size_t scores = sizeof(float) * card.classes.size();
  const std::size_t other = card.output == "mask" ? 1 : card.output == "logits" ? 0 : scores;
  const std::size_t small = card.logits_size(size).pixels();
  session.binding = {batch, size, allocate(3 * size.pixels()), allocate(scores * small),
                  allocate(other * size.pixels())};
  winners_.reserve(small);
  session.network = bind(session.binding, stream_.get());
  run_and_wait([&] {  // the first run sets up what a capture cannot
    CU(cuMemsetD8Async, address(session.binding.image), 0, batch * 3 * size.pixels(), stream_.get());
    session.network();
  });
  try {
    if (!backend_captures_) session.graph = capture(session.network);
  } catch (const Error& error) {
    std::clog << "pidnet: capturing a CUDA graph failed (" << error.what() << "), so " << size.text()
              << " runs without one, which is slower. A capture fails if another thread synchronises"
                 " the whole GPU meanwhile\n";
  }
  return session;
}

cuda::Owned<CUgraphExec> GpuPipeline::capture(const std::function<void()>& enqueue) {
  CUgraph graph = nullptr;
  CU(cuStreamBeginCapture, stream_.get(), CU_STREAM_CAPTURE_MODE_RELAXED);
  try {
    enqueue();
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
void GpuPipeline::launch(const char* kernel, Size size, Arguments... arguments) {
  CUfunction function;
  CU(cuModuleGetFunction, &function, module_.get(), kernel);
  void* pointers[] = {&arguments...};
  CU(cuLaunchKernel, function, (size.width + block_width - 1) / block_width,
     (size.height + block_height - 1) / block_height, 1, block_width, block_height, 1, 0,
     stream_.get(), pointers, nullptr);
}

void GpuPipeline::enqueue_preprocess(const Frame& frame, const Placement& placement, const Session& session) {
  const auto& [a, b, c] = frame.channels;
  const auto first = [&](Channel channel) { return frame.planes[channel.plane].data + channel.offset; };
  const auto row = [&](Channel channel) { return static_cast<long long>(frame.planes[channel.plane].stride); };
  const auto& k = frame.to_rgb;
  const auto [image, content, input] = placement;
  launch("preprocess", input, first(a), first(b), first(c), row(a), 1LL * a.step, row(b), 1LL * b.step,
         frame.planes.back().down, b.across, frame.top, frame.left, image.height, image.width, content.height,
         content.width, session.binding.image, input.height, input.width, k[0], k[1], k[2], k[3], k[4], k[5]);
}

void GpuPipeline::enqueue_network(const Session& session) {
  const Size small = card.logits_size(session.binding.size);
  if (session.graph) CU(cuGraphLaunch, session.graph.get(), stream_.get());
  else session.network();
  launch("winners", small, session.binding.logits, int(card.classes.size()), small.height, small.width,
         winners_.reserve(0), not_finite_);
}

void GpuPipeline::enqueue_mask(const Session& session, const Placement& placement, Byte* mask) {
  const Size small = card.logits_size(session.binding.size), size = placement.image;
  const auto rows = placement.logit_line(&Size::height, small, card.align_corners);
  const auto columns = placement.logit_line(&Size::width, small, card.align_corners);
  launch("mask", size, session.binding.logits, winners_.reserve(0), int(card.classes.size()),
         small.height, small.width, mask, size.height, size.width, float(rows.scale), float(rows.offset),
         float(columns.scale), float(columns.offset));
}

// The stream is idle between calls, even after a failure, so any buffer may then be freed.
void GpuPipeline::run_and_wait(const std::function<void()>& enqueue) {
  *not_finite_ = 0;
  try {
    enqueue();
  } catch (...) {
    CU_QUIETLY(cuStreamSynchronize, stream_.get());
    throw;
  }
  CU(cuStreamSynchronize, stream_.get());
  if (*not_finite_) throw Error(not_finite);
}

}  // namespace pidnet
