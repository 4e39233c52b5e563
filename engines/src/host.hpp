// The pipeline for models in host memory: resize, network and mask on the CPU.
#pragma once

#include "pipeline.hpp"
#include "kernels.hpp"

namespace pidnet {

class HostPipeline : public Pipeline {
 public:
  explicit HostPipeline(int threads) : workers_(threads) {}

  void segment(const Image& image, std::uint8_t* mask) final {
    const Size own{image.height, image.width}, size = input_size(image);
    const std::uint8_t* input = image.data;
    if (!(size == own && image.order == Order::rgb && image.stride == std::size_t(3) * own.width)) {
      input_.resize(3 * size.pixels());
      resize(image, input_.data(), size, workers_);
      input = input_.data();
    }
    const Logits logits = run(input, size);
    decode_mask(logits.classes == 1 ? with_background(logits) : logits, mask, own, card.align_corners,
                workers_);
  }

 protected:
  // Runs the network on contiguous RGB. The result is valid until the next call.
  virtual Logits run(const std::uint8_t* image, Size size) = 0;

  Workers workers_;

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
};

}  // namespace pidnet
