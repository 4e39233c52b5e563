// The path around a network on the GPU: upload, resize, network, mask and download.
// It launches the same kernels as Python does, from pidnet_deploy/imaging/pipeline.ptx.
#pragma once

#include <list>

#include "driver.hpp"
#include "engine.hpp"
#include "workers.hpp"

namespace pidnet {

class GpuEngine : public Engine {
 public:
  GpuEngine(Card model, int device);
  void segment(const Image& image, std::uint8_t* mask) final;
  void segment_on_device(const Image& image, std::uint8_t* mask, void* stream) final;

 protected:
  // One batch's memory on the device: contiguous uint8 NHWC RGB in, FP32 NCHW logits out.
  struct Binding {
    int batch;
    Size size;
    void* image;
    void* logits;
    void* other;  // for the card's mask or probabilities, where the plan has those
  };

  // Returns a function that queues the network on the stream.
  virtual std::function<void()> bind(const Binding& binding, CUstream stream) = 0;

  // Drops what `bind` returned. A backend calls this before it destroys what those functions use.
  void unbind() { lanes_.clear(); }

  cuda::Gpu gpu_;
  bool captures_itself_ = false;  // whether the backend records a CUDA graph of its own

 private:
  // All that one input size needs.
  struct Lane {
    Binding binding;
    std::list<cuda::Buffer> memory;
    std::function<void()> network;
    cuda::Owned<CUgraphExec> graph;  // where there is none, `network` is called
  };

  void segment_once(const Image& image, std::uint8_t* mask);
  void retry_with_more_memory(const std::function<void()>& attempt);
  Lane& lane_for(const Image& image);
  Lane new_lane(Size size);
  cuda::Owned<CUgraphExec> capture(const std::function<void()>& queue);
  void queue_resize(const Image& image, const Lane& lane);
  void queue_network(const Lane& lane);
  void queue_mask(const Lane& lane, std::uint8_t* mask, Size size);
  void wait_for(const std::function<void()>& queue);
  template <typename... Arguments>
  void launch(const char* kernel, Size size, Arguments... arguments);

  int device_;
  cuda::Owned<CUmodule> module_;
  cuda::Owned<CUstream> stream_;
  cuda::Owned<CUevent> event_;
  cuda::Buffer host_image_, host_mask_, flag_, image_, winners_, mask_;
  int* failed_;
  Workers copiers_{0};
  std::list<Lane> lanes_;  // the most recently used comes first
};

}  // namespace pidnet
