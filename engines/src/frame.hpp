// A validated image, and its place in the network's input. As in pidnet_deploy/imaging/frames.py and
// placement.py.
#pragma once

#include "card.hpp"

namespace pidnet {

using Byte = std::uint8_t;

// Each element of a plane has `bytes` bytes, and serves 2^down rows and 2^across columns.
struct Plane {
  int down, across, bytes;
  const Byte* data = nullptr;
  std::size_t stride = 0;
  std::size_t length = 0;  // of a row, in bytes
  int rows = 0;
};

// Where a row of R, G or B, or of Y, U or V, lies in its plane. A sample serves 2^across columns.
struct Channel {
  int plane, offset, step, across;
};

struct Frame {
  Order order;
  Size size;
  std::vector<Plane> planes;
  std::array<Channel, 3> channels;
  std::array<int, 6> to_rgb{};  // as `rgb_coefficients` in reference.py; zeros for RGB and BGR
  int top = 0, left = 0;        // not 0 only where a crop starts inside a sample of U and V

  Frame crop(int y, int x, Size part) const;
};

// Validates an image, and returns its region of interest. 16-bit samples are scaled into `storage`.
Frame make_frame(const Image& image, std::vector<Byte>& storage);

// Returns the size of an image's mask.
Size mask_size(const Image& image);

// The image is resized to `content`, at the input's top left. Mirror images fill the rest.
struct Placement {
  Size image, content, input;

  // Makes an image as large as the input holds, with its aspect ratio kept.
  static Placement fit(Size image, Size input);

  // Along one axis, the image's pixel n lies at scale * n + offset in the logits.
  struct Line {
    double scale, offset;
  };
  Line logit_line(int Size::* axis, Size logits, bool align_corners) const;
};

}  // namespace pidnet
