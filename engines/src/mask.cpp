// Logits to a mask, and to its confidence.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "pipeline.hpp"
#include "vectorised.hpp"

namespace pidnet {
namespace {

// The two logits that a pixel lies between, and the second one's weight.
struct Tap {
  int first, second;
  float weight;
};

std::vector<Tap> taps(const Placement& placement, int Size::* axis, Size logits, bool align_corners) {
  const auto [scale, offset] = placement.logit_line(axis, logits, align_corners);
  std::vector<Tap> result(placement.image.*axis);
  for (std::size_t n = 0; n < result.size(); ++n) {
    const double position = std::clamp(scale * double(n) + offset, 0.0, logits.*axis - 1.0);
    const int first = int(position);
    result[n] = {first, std::min(first + 1, logits.*axis - 1), float(position - first)};
  }
  return result;
}

constexpr int lanes = 8;

// Along one axis: the first pixel of each cell between two logits, and each pixel's weight.
struct Cells {
  explicit Cells(const std::vector<Tap>& taps) : starts(taps.back().first + 2, 0) {
    for (const Tap& tap : taps) ++starts[tap.first + 1], weights.push_back(tap.weight);
    for (int n = 0; n < count(); ++n) starts[n + 1] += starts[n];
    weights.resize(taps.size() + lanes);
  }
  int count() const { return int(starts.size()) - 1; }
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
  const int cells = across.count();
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

// One row of confidence, between two rows of logits that have been widened to the image's width.
VECTORISED void confidence_row(const float* __restrict upper, const float* __restrict lower, float down,
                               int classes, int width, float* __restrict best, float* __restrict total) {
  const auto score = [&](int at) { return upper[at] + down * (lower[at] - upper[at]); };
  for (int x = 0; x < width; ++x) best[x] = -INFINITY, total[x] = 0;
  for (int c = 0; c < classes; ++c)
    for (int x = 0; x < width; ++x) best[x] = std::max(best[x], score(c * width + x));
  for (int c = 0; c < classes; ++c)
    for (int x = 0; x < width; ++x) {
      // Unlike a call of exp, this is vectorised: exp(t)^16, by a series in t.
      const float t = std::max((score(c * width + x) - best[x]) * (1.f / 16), -1.f);
      float e = 1 + t * (1 + t * (1.f / 2 + t * (1.f / 6 + t * (1.f / 24 + t * (1.f / 120)))));
      e *= e, e *= e, e *= e, e *= e;
      total[x] += e;
    }
  for (int x = 0; x < width; ++x) total[x] = 1 / total[x];
}

}  // namespace

void decode_confidence(const Logits& logits, const Placement& placement, bool align_corners, float* out,
                       Workers& workers) {
  const auto rows = taps(placement, &Size::height, logits.size, align_corners);
  const auto columns = taps(placement, &Size::width, logits.size, align_corners);
  const int height = placement.image.height, width = placement.image.width;
  const std::size_t length = std::size_t(logits.classes) * width;
  workers.run(placement.image.pixels() >> 15, [&](int part, int parts) {
    std::vector<float> widened(2 * length), best(width);  // two rows of logits, by parity
    int held[] = {-1, -1};
    const auto widen = [&](int y) {
      float* const row = &widened[(y & 1) * length];
      for (int c = 0; c < logits.classes && held[y & 1] != y; ++c) {
        const float* source = logits.data + y * logits.row + c * logits.plane;
        for (int x = 0; x < width; ++x) {
          const float left = source[columns[x].first * logits.pixel], right = source[columns[x].second * logits.pixel];
          row[c * width + x] = left + columns[x].weight * (right - left);
        }
      }
      return held[y & 1] = y, row;
    };
    for (int y = height * part / parts; y < height * (part + 1) / parts; ++y)
      confidence_row(widen(rows[y].first), widen(rows[y].second), rows[y].weight, logits.classes, width,
                     best.data(), out + std::size_t(y) * width);
  });
}

void decode_mask(const Logits& logits, const Placement& placement, bool align_corners, Byte* mask,
                 Workers& workers) {
  const Cells down(taps(placement, &Size::height, logits.size, align_corners));
  const Cells across(taps(placement, &Size::width, logits.size, align_corners));
  const Size size = placement.image;
  const int height = down.count();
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
