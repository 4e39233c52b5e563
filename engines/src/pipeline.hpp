// The interface from a frame to its mask and its logits. Frames come one at a time.
#pragma once

#include "kernels.hpp"

namespace pidnet {

// Where a call's frame and mask are: on the host, or on a GPU and in the order of a stream.
struct Location {
  bool on_device = false;
  void* stream = nullptr;
};

class Pipeline {
 public:
  explicit Pipeline(int threads) : workers(threads) {}
  virtual ~Pipeline() = default;

  // Runs the network, and writes the mask unless that is null.
  virtual void segment(const Frame& frame, const Placement& placement, Byte* mask, Location where) = 0;

  // Returns the last call's logits, in host memory. They are valid until the next call.
  virtual Logits logits() = 0;

  // Copies a mask that was made on the host to the device.
  virtual void upload(const std::vector<Byte>&, Byte*) {}

  Card card;
  std::string backend;
  std::string precision;
  Workers workers;
};

inline constexpr char not_finite[] =
    "the network's output holds NaN or infinity: its weights are damaged, or its values are too "
    "large for this precision";

// Each takes the file's bytes, and its path for errors.
std::unique_ptr<Pipeline> open_native(std::string data, const std::string& path, const Options&);
std::unique_ptr<Pipeline> open_openvino(std::string data, const std::string& path, const Options&);
std::unique_ptr<Pipeline> open_tensorrt(std::string data, const std::string& path, Card, const Options&);

}  // namespace pidnet
