#include "tiles.hpp"

#include <algorithm>

namespace pidnet {
namespace {

constexpr Size default_tile{1024, 1024};
constexpr std::size_t max_tile_pixels = std::size_t(1) << 21;

// A tile's place along one axis, counted in logits. At each place, all tiles' weights sum to 1.
struct Span {
  int start;
  std::vector<float> weights;
};

std::vector<Span> spans(int total, int tile) {
  tile = std::min(tile, total);
  const int step = tile - tile / 4, gaps = (total - tile + step - 1) / step;
  const auto taper = [&](int n) { return std::min(n, tile - 1 - n) + 0.5; };
  std::vector<Span> result;
  std::vector<double> sums(total);
  for (int index = 0; index <= gaps; ++index) {
    result.push_back({(total - tile) * index / std::max(gaps, 1), {}});
    for (int n = 0; n < tile; ++n) sums[result.back().start + n] += taper(n);
  }
  for (Span& span : result)
    for (int n = 0; n < tile; ++n) span.weights.push_back(float(taper(n) / sums[span.start + n]));
  return result;
}

}  // namespace

Size tile_size(const Card& card) {
  if (card.plan) return {card.plan->usual[1], card.plan->usual[2]};
  const Size trained = card.trained_size.value_or(default_tile);
  return card.size.value_or(trained.pixels() <= max_tile_pixels ? trained : default_tile);
}

Logits tiled_logits(Pipeline& pipeline, const Frame& frame, Size tile, Location where,
                    std::vector<float>& storage) {
  const Card& card = pipeline.card;
  const Size total = card.logits_size(frame.size), small = card.logits_size(tile);
  const std::size_t classes = card.classes.size();
  storage.assign(classes * total.pixels(), 0.0f);
  const auto columns = spans(total.width, small.width);
  for (const Span& down : spans(total.height, small.height))
    for (const Span& across : columns) {
      const int top = down.start * card.output_stride, left = across.start * card.output_stride;
      const Size size{std::min(tile.height, frame.size.height - top), std::min(tile.width, frame.size.width - left)};
      pipeline.segment(frame.crop(top, left, size), {size, size, tile}, nullptr, where);
      const Logits part = pipeline.logits();
      for (std::size_t y = 0; y < down.weights.size(); ++y)
        for (std::size_t x = 0; x < across.weights.size(); ++x) {
          const float *scores = part.data + y * part.row + x * part.pixel, weight = down.weights[y] * across.weights[x];
          float* sums = &storage[((down.start + y) * total.width + across.start + x) * classes];
          for (std::size_t c = 0; c < classes; ++c) sums[c] += weight * scores[c * part.plane];
        }
    }
  return {storage.data(), int(classes), total, total.width * classes, classes, 1};
}

}  // namespace pidnet
