// segment MODEL IMAGE.ppm MASK.pgm
#include <algorithm>
#include <fstream>
#include <iostream>
#include <iterator>
#include <pidnet/segmenter.hpp>

int main(int count, char** arguments) try {
  if (count != 4) throw std::runtime_error("usage: segment MODEL IMAGE.ppm MASK.pgm");
  std::ifstream file(arguments[2], std::ios::binary);
  if (!file) throw std::runtime_error("cannot open the image");
  std::string magic;
  int width = 0, height = 0, most = 0;
  (file >> magic >> width >> height >> most).ignore();
  const std::vector<std::uint8_t> pixels(std::istreambuf_iterator<char>(file), {});
  if (magic != "P6" || most != 255 || pixels.size() != std::size_t(3) * width * height)
    throw std::runtime_error("the image must be a binary 8-bit PPM with no comments");

  pidnet::Segmenter segmenter(arguments[1]);
  const pidnet::Mask mask = segmenter.predict({pixels.data(), height, width});

  std::cout << segmenter.backend() << ", " << segmenter.precision() << '\n';
  for (std::size_t id = 0; id < segmenter.classes().size(); ++id)
    std::cout << segmenter.classes()[id] << ": " << std::count(mask.ids.begin(), mask.ids.end(), id) << '\n';
  std::ofstream out(arguments[3], std::ios::binary);
  out << "P5 " << width << ' ' << height << " 255\n";
  if (!out.write(reinterpret_cast<const char*>(mask.ids.data()), mask.ids.size()).flush())
    throw std::runtime_error("cannot write the mask");
} catch (const std::exception& error) {
  std::cerr << "segment: " << error.what() << '\n';
  return 2;
}
