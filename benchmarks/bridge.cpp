// Lets one Python process time the C++ library in turns with `Segmenter`.
#include <pidnet/segmenter.hpp>

extern "C" {
pidnet::Segmenter* open_model(const char* path) { return new pidnet::Segmenter(path); }
void close_model(pidnet::Segmenter* segmenter) { delete segmenter; }
void predict(pidnet::Segmenter* segmenter, const std::uint8_t* bgr, int height, int width,
             std::uint8_t* mask) {
  segmenter->predict({bgr, height, width, 0, pidnet::Order::bgr}, mask);
}
}
