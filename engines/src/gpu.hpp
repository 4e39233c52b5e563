// The pipeline for models in device memory: upload, resize, network, mask and download.
// It launches the same kernels as Python does, from pidnet_deploy/imaging/pipeline.ptx.
#pragma once

#include <list>

#include "driver.hpp"
#include "pipeline.hpp"
#include "workers.hpp"

namespace pidnet {

class GpuPipeline : public Pipeline {
 public:
  GpuPipeline(Card model, int device);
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

  // Returns a function that enqueues the network on the stream.
  virtual std::function<void()> bind(const Binding& binding, CUstream stream) = 0;

  // A backend calls this before it destroys anything that the functions from `bind` use.
  void drop_sessions() { sessions_.clear(); }

  cuda::Gpu gpu_;
  bool backend_captures_ = false;  // whether the backend records a CUDA graph of its own

 private:
  // The buffers and the graph for one input size.
  struct Session {
    Binding binding;
    std::list<cuda::Buffer> memory;
    std::function<void()> network;
    cuda::Owned<CUgraphExec> graph;  // where there is none, `network` is called
  };

  void segment_once(const Image& image, std::uint8_t* mask);
  void retry_with_more_memory(const std::function<void()>& attempt);
  Session& session_for(const Image& image);
  Session new_session(Size size);
  cuda::Owned<CUgraphExec> capture(const std::function<void()>& enqueue);
  void enqueue_resize(const Image& image, const Session& session);
  void enqueue_network(const Session& session);
  void enqueue_mask(const Session& session, std::uint8_t* mask, Size size);
  void run_and_wait(const std::function<void()>& enqueue);
  template <typename... Arguments>
  void launch(const char* kernel, Size size, Arguments... arguments);

  int device_;
  cuda::Owned<CUmodule> module_;
  cuda::Owned<CUstream> stream_;
  cuda::Owned<CUevent> event_;
  cuda::Buffer host_image_, host_mask_, flag_, image_, winners_, mask_;
  int* not_finite_;
  Workers copy_threads_{0};
  std::list<Session> sessions_;  // the most recently used comes first
};

}  // namespace pidnet
