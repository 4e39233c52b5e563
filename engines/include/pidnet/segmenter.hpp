// Semantic segmentation in a C++17 program: an image in, a mask out. docs/embed.md is the manual.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace pidnet {

/// Every failure. The message says what went wrong and what to do.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// How a frame's bytes are laid out. NV12 and I420 have even sides, and YUYV an even width.
enum class Order : int { rgb, bgr, nv12, yuyv, i420 };

/// The matrix by which a YUV frame's colours were encoded.
enum class Matrix : int { bt601, bt709, bt2020 };

struct Region {
  int x = 0, y = 0, width = 0, height = 0;
};

/// A frame, which the caller owns. For a CV_8UC3 `cv::Mat m`, this is
/// `{m.data, m.rows, m.cols, m.step, Order::bgr}`.
struct Image {
  const std::uint8_t* data = nullptr;
  int height = 0;
  int width = 0;
  /// Bytes from one row to the next; 0 means that rows have no gaps. I420's U and V have half of it.
  std::size_t stride = 0;
  Order order = Order::rgb;
  Matrix matrix = Matrix::bt601;
  bool full_range = false;  ///< Whether YUV values span 0 to 255, and not Y 16 to 235.
  int bits = 0;             ///< From 8 to 16: samples are `uint16_t` of this depth, in host memory.
  Region roi{};             ///< Unless it is all zeros, the result is that of the image cropped to it.
  /// NV12's UV, or I420's U and V. Null means that a plane comes right after the one before it.
  std::array<const std::uint8_t*, 2> chroma{};
};

/// A class id for each pixel, row after row.
struct Mask {
  int height = 0;
  int width = 0;
  std::vector<std::uint8_t> ids;
};

struct Options {
  int threads = 0;        ///< For a CPU backend; 0 means every core that the process may use.
  int device = 0;         ///< The GPU that runs a plan.
  std::string precision{};  ///< Empty means the file's. OpenVINO can also run FP32 files as "bf16".
  bool tile = false;      ///< Keep each image's scale, and run it as overlapping tiles.
  /// The network's size, for a dynamic file. By default the size that it was trained at, if known.
  int height = 0, width = 0;
  bool original_size = false;  ///< Run a dynamic file at each image's own size.
};

/// A loaded model. Threads may share one: their calls take turns.
class Segmenter {
 public:
  /// Opens a TensorRT plan, a CPU engine or an ONNX file.
  explicit Segmenter(const std::filesystem::path& model, const Options& options = {});
  Segmenter(Segmenter&&) noexcept;
  Segmenter& operator=(Segmenter&&) noexcept;
  ~Segmenter();

  /// Returns the mask, at the size of the image or of its region.
  Mask predict(const Image& image);

  /// Writes the mask to the caller's memory, and unless `confidence` is null, the winning class's
  /// probability too. Each needs room for one value for each pixel.
  void predict(const Image& image, std::uint8_t* mask, float* confidence = nullptr);

  /// Writes the mask, with the image and the mask on a plan's GPU. It follows the work that is queued on
  /// `stream`, a `cudaStream_t`, and returns when the mask is complete.
  void predict_on_device(const Image& image, std::uint8_t* mask, void* stream = nullptr);

  const std::vector<std::string>& classes() const;
  const std::vector<std::array<std::uint8_t, 3>>& palette() const;  ///< RGB
  const std::string& backend() const;    ///< "tensorrt", "native" or "openvino"
  const std::string& precision() const;  ///< Of the arithmetic really done.

 private:
  struct __attribute__((visibility("hidden"))) State;
  State& state() const;
  std::unique_ptr<State> state_;
};

}  // namespace pidnet
#pragma GCC visibility pop
