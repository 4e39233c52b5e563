// The path around a network that takes and returns host memory.
#pragma once

#include "engine.hpp"
#include "kernels.hpp"

namespace pidnet {

class HostEngine : public Engine {
 public:
  explicit HostEngine(int threads) : workers_(threads) {}

  void segment(const Image& image, std::uint8_t* mask) final {
    const Size own{image.height, image.width}, size = input_size(image);
    const std::uint8_t* input = image.data;
    if (!(size == own && image.order == Order::rgb && image.stride == std::size_t(3) * own.width)) {
      input_.resize(3 * size.pixels());
      resize(image, input_.data(), size, workers_);
      input = input_.data();
    }
    decode_mask(run(input, size), mask, own, workers_);
  }

 protected:
  // Runs the network on contiguous RGB. The result is valid until the next call.
  virtual Logits run(const std::uint8_t* image, Size size) = 0;

  Workers workers_;

 private:
  std::vector<std::uint8_t> input_;
};

}  // namespace pidnet
