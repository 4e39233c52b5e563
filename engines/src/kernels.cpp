#include "kernels.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "pipeline.hpp"

// One library serves any x86 processor, and takes the widest vectors that each has.
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

namespace pidnet {
namespace {

using Byte = std::uint8_t;

// An output position's two inputs, and the second one's weight.
struct Tap {
  int first, second;
  float weight;
};

std::vector<Tap> taps(int source, int target, bool align_corners) {
  std::vector<Tap> result(target);
  for (int n = 0; n < target; ++n) {
    const double position = align_corners ? n * (double(source - 1) / std::max(target - 1, 1))
                                          : std::max((n + 0.5) * source / target - 0.5, 0.0);
    const int first = int(position);
    result[n] = {first, std::min(first + 1, source - 1), float(position - first)};
  }
  return result;
}

VECTORISED void swap_row(const Byte* __restrict bgr, Byte* __restrict rgb, int width) {
  for (int x = 0; x < 3 * width; x += 3)
    rgb[x] = bgr[x + 2], rgb[x + 1] = bgr[x + 1], rgb[x + 2] = bgr[x];
}

VECTORISED void resize_row(const Byte* __restrict top, const Byte* __restrict bottom, float down,
                           int length, float* __restrict line, const Tap* __restrict columns,
                           int width, int red, Byte* __restrict out) {
  for (int x = 0; x < length; ++x) line[x] = top[x] + down * (bottom[x] - top[x]) + 0.5f;
  for (int x = 0; x < width; ++x, out += 3) {
    const float *left = line + 3 * columns[x].first, *right = line + 3 * columns[x].second;
    const auto blend = [&](int c) { return Byte(left[c] + columns[x].weight * (right[c] - left[c])); };
    out[0] = blend(red), out[1] = blend(1), out[2] = blend(2 - red);
  }
}

constexpr int lanes = 8;

// Along one axis: the first pixel of each cell between two logits, and each pixel's weight.
struct Cells {
  Cells(int source, int target, bool align_corners) : starts(source + 1, 0) {
    for (const Tap& tap : taps(source, target, align_corners))
      ++starts[tap.first + 1], weights.push_back(tap.weight);
    for (int n = 0; n < source; ++n) starts[n + 1] += starts[n];
    weights.resize(target + lanes);
  }
  std::vector<int> starts;
  std::vector<float> weights;
};

// One row of logits, with its classes last and each pixel's winner. The last pixel is repeated.
struct Row {
  bool read(const Logits& logits, int y) {
    const int width = logits.size.width, classes = logits.classes;
    scores.resize(std::size_t(width + 1) * classes), winners.resize(width + 1);
    const float* line = logits.data + std::min(y, logits.size.height - 1) * logits.row;
    bool finite = true;
    for (int x = 0; x <= width; ++x) {
      const float* pixel = line + std::min(x, width - 1) * logits.pixel;
      float top = pixel[0], *copy = &scores[std::size_t(x) * classes];
      int winner = 0;
      for (int c = 0; c < classes; ++c) {
        const float value = copy[c] = pixel[c * logits.plane];
        finite &= std::isfinite(value);
        winner = value > top ? c : winner, top = std::max(top, value);
      }
      winners[x] = winner;
    }
    return finite;
  }
  std::vector<float> scores;
  std::vector<int> winners;
};

// Bilinear weights are convex, so a cell whose corners agree has that class throughout, and
// elsewhere a class that loses to one other class at all four corners cannot win.
VECTORISED void decode_band(const Row& high, const Row& low, int classes, const Cells& across,
                            const float* down, int rows, Byte* mask, std::size_t width) {
  using Floats = float __attribute__((vector_size(4 * lanes)));
  using Ids = int __attribute__((vector_size(4 * lanes)));
  const int cells = int(across.starts.size()) - 1;
  for (int x = 0; x < cells; ++x)
    std::fill(mask + across.starts[x], mask + across.starts[x + 1], Byte(high.winners[x]));
  for (int y = 1; y < rows; ++y) std::memcpy(mask + y * width, mask, width);

  for (int x = 0; x < cells; ++x) {
    const int corners[] = {high.winners[x], high.winners[x + 1], low.winners[x], low.winners[x + 1]};
    if (corners[0] == corners[1] && corners[0] == corners[2] && corners[0] == corners[3]) continue;
    const float *a = &high.scores[x * classes], *b = a + classes;
    const float *c = &low.scores[x * classes], *d = c + classes;
    int candidates[256], count = 0;
    for (int n = 0; n < classes; ++n) {
      bool beaten = false;
      for (const int k : corners) beaten |= (a[n] < a[k]) & (b[n] < b[k]) & (c[n] < c[k]) & (d[n] < d[k]);
      candidates[count] = n, count += !beaten;
    }
    for (int start = across.starts[x], stop = across.starts[x + 1]; start < stop; start += lanes) {
      Floats weights;
      std::memcpy(&weights, &across.weights[start], sizeof weights);
      for (int y = 0; y < rows; ++y) {
        Floats best = Floats{} - INFINITY;
        Ids ids{};
        for (int n = 0; n < count; ++n) {
          const int k = candidates[n];
          const float left = a[k] + down[y] * (c[k] - a[k]), right = b[k] + down[y] * (d[k] - b[k]);
          const Floats values = left + weights * (right - left);
          ids = values > best ? Ids{} + k : ids, best = values > best ? values : best;
        }
        Byte* out = mask + y * width + start;
        for (int n = 0; n < lanes && start + n < stop; ++n) out[n] = Byte(ids[n]);
      }
    }
  }
}

}  // namespace

void resize(const Image& image, Byte* out, Size size, Workers& workers) {
  const bool same = size == Size{image.height, image.width}, bgr = image.order == Order::bgr;
  const auto rows = taps(image.height, size.height, false);
  const auto columns = taps(image.width, size.width, false);
  const std::size_t length = std::size_t(3) * size.width;
  workers.run(size.pixels() >> (same ? 18 : 16), [&](int part, int parts) {
    std::vector<float> line(same ? 0 : 3 * image.width);
    for (int y = size.height * part / parts; y < size.height * (part + 1) / parts; ++y) {
      const Byte* top = image.data + rows[y].first * image.stride;
      if (!same)
        resize_row(top, image.data + rows[y].second * image.stride, rows[y].weight, int(line.size()),
                   line.data(), columns.data(), size.width, bgr ? 2 : 0, out + y * length);
      else if (bgr)
        swap_row(top, out + y * length, size.width);
      else
        std::memcpy(out + y * length, top, length);
    }
  });
}

void decode_mask(const Logits& logits, Byte* mask, Size size, bool align_corners, Workers& workers) {
  const int height = logits.size.height;
  const Cells down(height, size.height, align_corners);
  const Cells across(logits.size.width, size.width, align_corners);
  workers.run(size.pixels() >> 17, [&](int part, int parts) {
    Row high, low;
    const int first = height * part / parts;
    for (int y = first; y <= height * (part + 1) / parts; ++y) {
      std::swap(high, low);
      if (!low.read(logits, y)) throw Error(not_finite);
      if (y == first) continue;
      if (const int start = down.starts[y - 1], rows = down.starts[y] - start; rows)
        decode_band(high, low, logits.classes, across, &down.weights[start], rows,
                    mask + std::size_t(start) * size.width, size.width);
    }
  });
}

}  // namespace pidnet
