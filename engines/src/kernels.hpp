// The CPU's kernels around the network. pidnet_deploy/imaging/reference.py defines their results.
// They stay outside the graph, whose own Resize and ArgMax take several times as long.
#pragma once

#include "frame.hpp"
#include "workers.hpp"

namespace pidnet {

// One image's scores. The strides count floats.
struct Logits {
  const float* data;
  int classes;
  Size size;
  std::size_t row, pixel, plane;

  static Logits planar(const float* data, int classes, Size size) {
    return {data, classes, size, std::size_t(size.width), 1, size.pixels()};
  }
};

// Writes the network's input to `out`, as contiguous RGB.
void preprocess(const Frame& frame, const Placement& placement, Byte* out, Workers& workers);

// Upsamples and takes the argmax in one pass. Throws if a score is not finite.
void decode_mask(const Logits& logits, const Placement& placement, bool align_corners, Byte* mask,
                 Workers& workers);

// Writes the winning class's probability at each of the image's pixels.
void decode_confidence(const Logits& logits, const Placement& placement, bool align_corners, float* out,
                       Workers& workers);

}  // namespace pidnet
