// The CPU's resize and mask kernels. pidnet_deploy/imaging/reference.py defines their results.
// They stay outside the graph, whose own Resize and ArgMax take several times as long.
#pragma once

#include "card.hpp"
#include "workers.hpp"

namespace pidnet {

// One image's scores. The strides count floats.
struct Logits {
  const float* data;
  int classes;
  Size size;
  std::size_t row, pixel, plane;
};

// Writes `image` to `out` as contiguous RGB of the given size.
void resize(const Image& image, std::uint8_t* out, Size size, Workers& workers);

// Upsamples and takes the argmax in one pass. Throws if a score is not finite.
void decode_mask(const Logits& logits, std::uint8_t* mask, Size size, bool align_corners,
                 Workers& workers);

}  // namespace pidnet
