#include "frame.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace pidnet {
namespace {

Frame layout(Order order) {
  const Plane pixels{0, 0, 3}, luma{0, 0, 1}, chroma{1, 1, 1};
  switch (order) {
    case Order::rgb: return {order, {}, {pixels}, {{{0, 0, 3, 0}, {0, 1, 3, 0}, {0, 2, 3, 0}}}};
    case Order::bgr: return {order, {}, {pixels}, {{{0, 2, 3, 0}, {0, 1, 3, 0}, {0, 0, 3, 0}}}};
    case Order::nv12: return {order, {}, {luma, {1, 1, 2}}, {{{0, 0, 1, 0}, {1, 0, 2, 1}, {1, 1, 2, 1}}}};
    case Order::yuyv: return {order, {}, {{0, 1, 4}}, {{{0, 0, 2, 0}, {0, 1, 4, 1}, {0, 3, 4, 1}}}};
    case Order::i420: return {order, {}, {luma, chroma, chroma}, {{{0, 0, 1, 0}, {1, 0, 1, 1}, {2, 0, 1, 1}}}};
  }
  throw Error("there is no pixel format " + std::to_string(int(order)));
}

std::array<int, 6> rgb_coefficients(Matrix matrix, bool full_range) {
  constexpr double shares[][2] = {{0.299, 0.114}, {0.2126, 0.0722}, {0.2627, 0.0593}};
  if (unsigned(matrix) >= std::size(shares))
    throw Error("there is no colour matrix " + std::to_string(int(matrix)));
  const auto [red, blue] = shares[int(matrix)];
  const double black = full_range ? 0 : 16, luma = full_range ? 1 : 219. / 255, chroma = full_range ? 1 : 224. / 255;
  const double v = 2 * (1 - red) / chroma, u = 2 * (1 - blue) / chroma, green = 1 - red - blue;
  const auto fixed = [](double factor) { return int(std::lround(8192 * factor)); };
  return {fixed(1 / luma), fixed(v), fixed(-u * blue / green), fixed(-v * red / green), fixed(u),
          int(std::lround(32 * (128 - black) / luma)) + 17};
}

// Keeps the top eight bits of each sample. 65,535 is white at any depth.
void narrow(Frame& frame, int bits, std::vector<Byte>& storage) {
  std::size_t total = 0;
  for (const Plane& plane : frame.planes) total += plane.rows * plane.length;
  storage.resize(total);
  Byte* out = storage.data();
  std::uint16_t seen = 0;
  for (Plane& plane : frame.planes) {
    const std::size_t length = plane.length;
    for (int y = 0; y < plane.rows; ++y) {
      const Byte* __restrict row = plane.data + y * plane.stride;
      Byte* __restrict narrowed = out + y * length;
      for (std::size_t x = 0; x < length; ++x) {
        std::uint16_t sample;
        std::memcpy(&sample, row + 2 * x, 2);
        seen |= sample == 0xFFFF ? 0 : sample, narrowed[x] = Byte(sample >> (bits - 8));
      }
    }
    plane.data = out, plane.stride = length, out += plane.rows * length;
  }
  if (seen >> bits)
    throw Error("the image has a sample that " + std::to_string(bits) +
                " bits cannot hold; pass the camera's depth as bits, or 16 if its data is in the top bits");
}

}  // namespace

Size mask_size(const Image& image) {
  check_size({image.height, image.width}, "the image");
  const auto [x, y, width, height] = image.roi;
  if (!(x || y || width || height)) return {image.height, image.width};
  if (std::min(x, y) < 0 || std::min(width, height) < 1 || width > image.width - x || height > image.height - y)
    throw Error("the region is empty or reaches outside the image, which is " + std::to_string(image.width) +
                " wide and " + std::to_string(image.height) + " high");
  return {height, width};
}

Frame make_frame(const Image& image, std::vector<Byte>& storage) {
  const Size region = mask_size(image);
  if (!image.data) throw Error("the image's data is a null pointer");
  if (image.bits && (image.bits < 8 || image.bits > 16))
    throw Error("bits must be from 8 to 16, or 0 for bytes, not " + std::to_string(image.bits));
  Frame frame = layout(image.order);
  frame.size = {image.height, image.width};
  if (const Plane& last = frame.planes.back(); last.across) {
    frame.to_rgb = rgb_coefficients(image.matrix, image.full_range);
    if (image.width % 2 || image.height % (1 << last.down))
      throw Error("the frame is " + frame.size.text() + ", and its format needs even sides");
  }
  const std::size_t sample = image.bits ? 2 : 1;
  const Byte* next = image.data;
  for (std::size_t n = 0; n < frame.planes.size(); ++n) {
    Plane& plane = frame.planes[n];
    plane.rows = image.height >> plane.down, plane.length = (image.width >> plane.across) * plane.bytes;
    plane.stride = image.stride ? image.stride / (n && image.order == Order::i420 ? 2 : 1) : sample * plane.length;
    if (plane.stride < sample * plane.length)
      throw Error("the image's stride is " + std::to_string(image.stride) + " bytes, and a row needs " +
                  std::to_string(sample * plane.length) + "; check its format, and pass the stride in bytes");
    plane.data = n && image.chroma[n - 1] ? image.chroma[n - 1] : next;
    if (n + 1 < frame.planes.size()) next = plane.data + plane.rows * plane.stride;
  }
  if (image.bits) narrow(frame, image.bits, storage);
  return frame.crop(image.roi.y, image.roi.x, region);
}

Frame Frame::crop(int y, int x, Size part) const {
  Frame view = *this;
  y += top, x += left;
  view.size = part, view.top = y % (1 << planes.back().down), view.left = x % (1 << planes.back().across);
  for (Plane& plane : view.planes) {
    const int row = (y - view.top) >> plane.down, column = (x - view.left) >> plane.across;
    plane.data += row * plane.stride + column * plane.bytes;
    plane.rows = ((y + part.height - 1) >> plane.down) + 1 - row;
    plane.length = (((x + part.width - 1) >> plane.across) + 1 - column) * plane.bytes;
  }
  return view;
}

Placement Placement::fit(Size image, Size input) {
  const auto scaled = [](int side, int to, int from) { return std::max((2 * side * to + from) / (2 * from), 1); };
  if (image.height * input.width >= image.width * input.height)
    return {image, {input.height, scaled(image.width, input.height, image.height)}, input};
  return {image, {scaled(image.height, input.width, image.width), input.width}, input};
}

Placement::Line Placement::logit_line(int Size::* axis, Size logits, bool align_corners) const {
  if (align_corners)
    return {double(content.*axis - 1) * (logits.*axis - 1) /
                (double(std::max(image.*axis - 1, 1)) * std::max(input.*axis - 1, 1)), 0};
  const double scale = double(content.*axis) * (logits.*axis) / (double(image.*axis) * (input.*axis));
  return {scale, scale / 2 - 0.5};
}

}  // namespace pidnet
