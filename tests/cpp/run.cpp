// run MODEL PRECISION THREADS [HEIGHT WIDTH STRIDE ORDER FILE]...
// Writes FILE.mask for each raw image, and checks that two threads at once get that mask too.
// The environment gives the other options, as numbers.
#include <fstream>
#include <future>
#include <iostream>
#include <iterator>
#include <pidnet/segmenter.hpp>

int setting(const char* name) { return std::getenv(name) ? std::stoi(std::getenv(name)) : 0; }

int main(int count, char** text) try {
  const std::vector<std::string> words(text, text + count);
  pidnet::Segmenter opened(words[1], {std::stoi(words[3]), 0, words[2], setting("tile") != 0, setting("height"),
                                      setting("width"), setting("original_size") != 0});
  pidnet::Segmenter segmenter = std::move(opened);
  std::cout << segmenter.backend() << '\n' << segmenter.precision() << '\n';
  for (const auto& name : segmenter.classes()) std::cout << name << '\n';

  for (int n = 4; n < count; n += 5) {
    std::ifstream file(words[n + 4], std::ios::binary);
    std::vector<std::uint8_t> pixels(std::istreambuf_iterator<char>(file), {});
    pixels.shrink_to_fit();  // so that the sanitizer sees a read past the end
    const std::size_t order = std::string("rgb  bgr  nv12 yuyv i420").find(words[n + 3]);
    const pidnet::Image image{pixels.data(), std::stoi(words[n]), std::stoi(words[n + 1]),
                              std::stoul(words[n + 2]), pidnet::Order(words[n + 3] == "device" ? 0 : order / 5),
                              pidnet::Matrix(setting("matrix")), setting("full_range") != 0, setting("bits"),
                              {setting("x"), setting("y"), setting("w"), setting("h")}};
    if (words[n + 3] == "device") segmenter.predict_on_device(image, pixels.data());
    auto other = std::async(std::launch::async, [&] { return segmenter.predict(image); });
    const pidnet::Mask mask = segmenter.predict(image);
    if (other.get().ids != mask.ids) return 1;
    if (setting("confidence")) {
      std::vector<std::uint8_t> ids(mask.ids.size());
      std::vector<float> confidence(ids.size());
      segmenter.predict(image, ids.data(), confidence.data());
      if (ids != mask.ids) return 1;
      std::ofstream(words[n + 4] + ".confidence", std::ios::binary)
          .write(reinterpret_cast<const char*>(confidence.data()), 4 * confidence.size());
    }
    std::ofstream(words[n + 4] + ".mask", std::ios::binary)
        .write(reinterpret_cast<const char*>(mask.ids.data()), mask.ids.size());
  }
} catch (const pidnet::Error& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
