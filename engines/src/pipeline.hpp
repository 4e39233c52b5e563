// The interface from an image to its mask. Images are valid, have a stride, and come one at a time.
#pragma once

#include "card.hpp"

namespace pidnet {

class Pipeline {
 public:
  virtual ~Pipeline() = default;
  virtual void segment(const Image& image, std::uint8_t* mask) = 0;
  virtual void segment_on_device(const Image&, std::uint8_t*, void* /*stream*/) {
    throw Error("the " + backend + " backend reads host memory; use predict(), or open a plan");
  }

  Card card;
  std::string backend;
  std::string precision;

 protected:
  // The size at which the network runs on an image.
  Size input_size(const Image& image) const {
    return card.size.value_or(Size{image.height, image.width});
  }
};

inline constexpr char not_finite[] =
    "the network's output holds NaN or infinity: its weights are damaged, or its values are too "
    "large for this precision";

// Each takes the file's bytes, and its path for errors.
std::unique_ptr<Pipeline> open_native(std::string data, const std::string& path, const Options&);
std::unique_ptr<Pipeline> open_openvino(std::string data, const std::string& path, const Options&);
std::unique_ptr<Pipeline> open_tensorrt(std::string data, const std::string& path, Card, const Options&);

}  // namespace pidnet
