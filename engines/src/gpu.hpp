// The pipeline for models in device memory: upload, resize, network, mask and download.
// It launches the same kernels as Python does, from pidnet_deploy/imaging/pipeline.ptx.
#pragma once

#include <list>

#include "driver.hpp"
#include "pipeline.hpp"

namespace pidnet {

class GpuPipeline : public Pipeline {
 public:
  GpuPipeline(Card model, int device);
  void segment(const Frame& frame, const Placement& placement, Byte* mask, Location where) final;
  Logits logits() final;
  void upload(const std::vector<Byte>& mask, Byte* target) final;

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

  void segment_from_host(Frame frame, const Placement& placement, Byte* mask);
  void segment_on_device(const Frame& frame, const Placement& placement, Byte* mask, void* stream);
  void check_on_device(const void* pointer) const;
  void retry_with_more_memory(const std::function<void()>& attempt);
  Session& session_for(Size size);
  Session new_session(Size size);
  cuda::Owned<CUgraphExec> capture(const std::function<void()>& enqueue);
  void enqueue_preprocess(const Frame& frame, const Placement& placement, const Session& session);
  void enqueue_network(const Session& session);
  void enqueue_mask(const Session& session, const Placement& placement, Byte* mask);
  void run_and_wait(const std::function<void()>& enqueue);
  template <typename... Arguments>
  void launch(const char* kernel, Size size, Arguments... arguments);

  int device_;
  cuda::Owned<CUmodule> module_;
  cuda::Owned<CUstream> stream_;
  cuda::Owned<CUevent> event_;
  cuda::Buffer host_image_, host_mask_, host_logits_, flag_, image_, winners_, mask_;
  int* not_finite_;
  std::list<Session> sessions_;  // the most recently used comes first
};

}  // namespace pidnet
