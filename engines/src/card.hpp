// The card by which every model describes itself. docs/reference.md gives its format.
#pragma once

#include <optional>
#include <string_view>

#include "pidnet/segmenter.hpp"

namespace pidnet {

struct Size {
  int height = 0;
  int width = 0;

  std::size_t pixels() const { return std::size_t(height) * width; }
  std::string text() const { return std::to_string(height) + "x" + std::to_string(width); }
  bool operator==(Size other) const { return height == other.height && width == other.width; }
};

struct Plan {
  std::string sha256;
  std::string origin;          // the TensorRT release and the GPU that it was built for
  std::array<int, 3> minimum;  // batch, height, width
  std::array<int, 3> maximum;
  std::array<int, 3> usual{};
};

struct Card {
  std::vector<std::string> classes;
  std::vector<std::array<std::uint8_t, 3>> palette;
  std::optional<Size> size;  // none where it is dynamic
  std::optional<Size> trained_size;  // in a dynamic file: what it runs at unless a size is given
  std::string precision;
  std::string output;
  std::optional<Plan> plan;
  int outputs = 0;  // of the head: one for each class, or one that is thresholded at 0
  int output_stride = 0;
  bool align_corners = false;  // in the bilinear upsampling from the logits to the mask
  bool not_on_openvino = false;  // an imported network for which it gives other logits

  Size logits_size(Size input) const {
    return {(input.height - 1) / output_stride + 1, (input.width - 1) / output_stride + 1};
  }
};

// `source` names the file in errors.
Card parse_card(std::string_view text, const std::string& source);

// Refuses an empty or oversized image.
void check_size(Size size, const std::string& what);

}  // namespace pidnet
