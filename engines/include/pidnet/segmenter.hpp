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

enum class Order { rgb, bgr };

/// Three bytes a pixel, which the caller owns. For a CV_8UC3 `cv::Mat m`, this is
/// `{m.data, m.rows, m.cols, m.step, Order::bgr}`.
struct Image {
  const std::uint8_t* data = nullptr;
  int height = 0;
  int width = 0;
  std::size_t stride = 0;  ///< Bytes from one row to the next; 0 means 3 * width.
  Order order = Order::rgb;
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
  std::string precision;  ///< Empty means the file's. OpenVINO can also run FP32 files as "bf16".
};

/// A loaded model. Threads may share one: their calls take turns.
class Segmenter {
 public:
  /// Opens a TensorRT plan, a CPU engine or an ONNX file.
  explicit Segmenter(const std::filesystem::path& model, const Options& options = {});
  Segmenter(Segmenter&&) noexcept;
  Segmenter& operator=(Segmenter&&) noexcept;
  ~Segmenter();

  /// Returns the mask, at the image's own size.
  Mask predict(const Image& image);

  /// Writes the mask to `height * width` bytes of the caller's.
  void predict(const Image& image, std::uint8_t* mask);

  /// The same with the image and the mask on a plan's GPU. It follows the work that is queued on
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
