// The pipeline for models in host memory: resize, network and mask on the CPU.
#pragma once

#include "pipeline.hpp"

namespace pidnet {

class HostPipeline : public Pipeline {
 public:
  using Pipeline::Pipeline;

  void segment(const Frame& frame, const Placement& placement, Byte* mask, Location where) final {
    if (where.on_device)
      throw Error("the " + backend + " backend reads host memory; use predict(), or open a plan");
    const Plane& plane = frame.planes[0];
    const Byte* input = plane.data;
    if (!(frame.size == placement.input && frame.order == Order::rgb && plane.stride == plane.length)) {
      input_.resize(3 * placement.input.pixels());
      preprocess(frame, placement, input_.data(), workers);
      input = input_.data();
    }
    logits_ = run(input, placement.input);
    if (logits_.classes == 1) logits_ = with_background(logits_);
    if (mask) decode_mask(logits_, placement, card.align_corners, mask, workers);
  }

  Logits logits() final { return logits_; }

 protected:
  // Runs the network on contiguous RGB. The result is valid until the next call.
  virtual Logits run(const Byte* image, Size size) = 0;

 private:
  // Puts a logit of 0 before a head's only one, so that their argmax is its threshold at 0.
  Logits with_background(const Logits& one) {
    const std::size_t width = one.size.width;
    pairs_.assign(2 * one.size.pixels(), 0.0f);
    for (std::size_t n = 0; n < one.size.pixels(); ++n)
      pairs_[2 * n + 1] = one.data[n / width * one.row + n % width * one.pixel];
    return {pairs_.data(), 2, one.size, 2 * width, 2, 1};
  }

  std::vector<std::uint8_t> input_;
  std::vector<float> pairs_;
  Logits logits_{};
};

}  // namespace pidnet
