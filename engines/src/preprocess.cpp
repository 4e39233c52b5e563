// A frame to the network's input, by the method of pidnet_deploy/imaging/resize.py.
#include <algorithm>
#include <cstring>

#include "kernels.hpp"
#include "vectorised.hpp"

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Column{__VA_ARGS__})
#endif

namespace pidnet {
namespace {

constexpr int block = 16;  // rows that are made at once
using Word = std::uint16_t;
using Column = Byte __attribute__((vector_size(block), aligned(1), may_alias));
using Words = Word __attribute__((vector_size(2 * block), aligned(1), may_alias));

// Each output averages `taps` inputs from its `first`, with weights that sum to 256.
struct Filter {
  Filter(int source, int target, int padded, int origin) {
    const int half = std::max(source, target), unit = 2 * target;
    const auto start = [&](int n) { return (2 * n + 1) * source - half; };
    const auto lowest = [&](int n) { return std::max(start(n), 0) / unit; };
    for (int n = 0; n < target; ++n)
      taps = std::max(taps, std::min((start(n) + 2 * half - 1) / unit, source - 1) - lowest(n) + 1);
    for (int position = 0; position < padded; ++position) {
      const int n = std::min(position % unit, unit - 1 - position % unit);
      const int from = std::min(lowest(n), source - taps);
      first.push_back(from + origin);
      for (int edge = from + 1, before = 0; edge <= from + taps; ++edge) {
        const int inside = std::clamp(unit * edge - start(n), 0, 2 * half);
        const int covered = edge == source ? 256 : (inside * 128 + half / 2) / half;
        weights.push_back(Word(covered - before)), before = covered;
      }
    }
  }
  int taps = 1;
  std::vector<int> first;
  std::vector<Word> weights;
};

VECTORISED void swap_row(const Byte* __restrict bgr, Byte* __restrict rgb, int width) {
  for (int x = 0; x < 3 * width; x += 3)
    rgb[x] = bgr[x + 2], rgb[x + 1] = bgr[x + 1], rgb[x + 2] = bgr[x];
}

// Even and odd bytes are summed apart, which needs no shuffles.
VECTORISED void filter_down(const Plane plane, const Filter& down, int y, Byte* __restrict line) {
  const int taps = down.taps, first = down.first[y];
  const Word* weights = &down.weights[std::size_t(y) * taps];
  const auto row = [&](int tap) { return plane.data + ((first + tap) >> plane.down) * plane.stride; };
  constexpr std::size_t chunk = 2 * sizeof(Words);
  if (plane.length < chunk) {
    for (std::size_t x = 0; x < plane.length; ++x) {
      int sum = 128;
      for (int tap = 0; tap < taps; ++tap) sum += row(tap)[x] * weights[tap];
      line[x] = Byte(sum >> 8);
    }
    return;
  }
  for (std::size_t start = 0; start < plane.length; start += chunk) {
    const std::size_t x = std::min(start, plane.length - chunk);
    Words even = Words{} + 128, odd = even, next_even = even, next_odd = even;
    for (int tap = 0; tap < taps; ++tap) {
      const Words* pairs = reinterpret_cast<const Words*>(row(tap) + x);
      const Word weight = weights[tap];
      even += (pairs[0] & 255) * weight, odd += (pairs[0] >> 8) * weight;
      next_even += (pairs[1] & 255) * weight, next_odd += (pairs[1] >> 8) * weight;
    }
    Words* out = reinterpret_cast<Words*>(line + x);
    out[0] = (even >> 8) | (odd & 0xFF00), out[1] = (next_even >> 8) | (next_odd & 0xFF00);
  }
}

// Transposes `count` blocks of 16x16 bytes. Rows are `pitch` apart, and blocks `step`.
VECTORISED void transpose(const Byte* from, std::size_t from_pitch, std::size_t from_step, Byte* to,
                          std::size_t to_pitch, std::size_t to_step, std::size_t count) {
  for (; count; --count, from += from_step, to += to_step) {
    Column rows[5][block];
#pragma GCC unroll 16
    for (int n = 0; n < block; ++n) rows[0][n] = *reinterpret_cast<const Column*>(from + n * from_pitch);
#pragma GCC unroll 32
    for (int step = 0; step < 32; ++step) {
      const int round = step / 8, n = step % 8;
      const Column a = rows[round][n], b = rows[round][n + 8];
      rows[round + 1][2 * n] = SHUFFLE(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      rows[round + 1][2 * n + 1] = SHUFFLE(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
#pragma GCC unroll 16
    for (int n = 0; n < block; ++n) *reinterpret_cast<Column*>(to + n * to_pitch) = rows[4][n];
  }
}

// Filters one channel of transposed rows. Even and odd rows are summed apart.
VECTORISED void filter_across(const Byte* columns, const Channel channel, const Filter& across,
                              Byte* __restrict out) {
  using Pairs = Word __attribute__((vector_size(block), aligned(1), may_alias));
  const int taps = across.taps, step = channel.step * block;
  const Word* weight = across.weights.data();
  for (const int first : across.first) {
    Pairs even = Pairs{} + 128, odd = even;
    for (int tap = first; tap < first + taps; ++tap, ++weight) {
      const Pairs pairs = *reinterpret_cast<const Pairs*>(columns + (tap >> channel.across) * step);
      even += (pairs & 255) * *weight, odd += (pairs >> 8) * *weight;
    }
    *reinterpret_cast<Pairs*>(out) = (even >> 8) | (odd & 0xFF00), out += 3 * block;
  }
}

VECTORISED void to_rgb(Byte* columns, int width, const std::array<int, 6>& factors) {
  using Short = std::int16_t;
  const Short luma = Short(factors[0]), red_v = Short(factors[1]), green_u = Short(factors[2]);
  const Short green_v = Short(factors[3]), blue_u = Short(factors[4]), bias = Short(factors[5]);
  const auto high = [](Short a, Short b) { return Short(a * b >> 16); };
  const auto byte = [](Short value) { return Byte(std::min<Short>(std::max<Short>(value, 0), 255 * 32) >> 5); };
  for (Byte* end = columns + 3 * block * width; columns < end; columns += 3 * block) {
#pragma GCC unroll 1
    for (int n = 0; n < block; ++n) {
      const auto centred = [&](int c) { return Short((columns[c * block + n] - 128) * 256); };
      const Short grey = Short(high(centred(0), luma) + bias), u = centred(1), v = centred(2);
      columns[n] = byte(Short(grey + high(v, red_v)));
      columns[block + n] = byte(Short(grey + high(u, green_u) + high(v, green_v)));
      columns[2 * block + n] = byte(Short(grey + high(u, blue_u)));
    }
  }
}

void resize(const Frame& frame, const Placement& placement, Byte* out, Workers& workers) {
  const int height = placement.content.height, width = placement.input.width;
  const Filter down(frame.size.height, height, height, frame.top);
  const Filter across(frame.size.width, placement.content.width, width, frame.left);
  std::vector<std::size_t> starts{0};  // of each plane in a line, and then the line's length
  for (const Plane& plane : frame.planes) starts.push_back(starts.back() + plane.length);
  const std::size_t length = std::size_t(3) * width, pitch = ((std::max(starts.back(), length) / 64 + 1) | 1) * 64;
  workers.run((starts.back() * frame.size.height + length * height) >> 19, [&](int part, int parts) {
    const std::unique_ptr<Byte[]> scratch(new Byte[3 * block * pitch]);
    Byte *lines = scratch.get(), *transposed = lines + block * pitch, *resized = transposed + block * pitch;
    for (int top = height * part / parts, bottom = height * (part + 1) / parts; top < bottom; top += block) {
      const int rows = std::min(block, bottom - top);
      for (int y = 0; y < rows; ++y)
        for (std::size_t n = 0; n < frame.planes.size(); ++n)
          filter_down(frame.planes[n], down, top + y, lines + y * pitch + starts[n]);
      transpose(lines, pitch, block, transposed, block, block * block, (starts.back() + block - 1) / block);
      for (int c = 0; c < 3; ++c) {
        const Channel channel = frame.channels[c];
        filter_across(transposed + (starts[channel.plane] + channel.offset) * block, channel, across,
                      resized + c * block);
      }
      if (frame.to_rgb[0]) to_rgb(resized, width, frame.to_rgb);
      transpose(resized, block, block * block, lines, pitch, block, (length + block - 1) / block);
      for (int y = 0; y < rows; ++y) std::memcpy(out + (top + y) * length, lines + y * pitch, length);
    }
  });
}

}  // namespace

void preprocess(const Frame& frame, const Placement& placement, Byte* out, Workers& workers) {
  const int height = placement.content.height, width = placement.input.width;
  const std::size_t length = std::size_t(3) * width;
  if (frame.size == placement.content && frame.size.width == width && !frame.to_rgb[0])
    workers.run(frame.size.pixels() >> 18, [&](int part, int parts) {
      for (int y = height * part / parts; y < height * (part + 1) / parts; ++y) {
        const Byte* row = frame.planes[0].data + y * frame.planes[0].stride;
        if (frame.order == Order::bgr) swap_row(row, out + y * length, width);
        else std::memcpy(out + y * length, row, length);
      }
    });
  else resize(frame, placement, out, workers);
  for (int y = height; y < placement.input.height; ++y)
    std::memcpy(out + y * length, out + (y - 2 * (y % height) - 1) * length, length);
}

}  // namespace pidnet
