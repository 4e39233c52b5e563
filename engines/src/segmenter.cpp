#include <mutex>

#include "pipeline.hpp"
#include "files.hpp"

namespace pidnet {
namespace {

constexpr int max_threads = 1024;

Card plan_card(const std::string& data, const std::string& path) {
  const std::string beside = path + ".json";
  if (!std::filesystem::exists(beside))
    throw Error(path + " has no card: " + beside + " must be beside it. Copy both files");
  Card card = parse_card(read_file(beside), path);
  if (!card.plan || card.plan->sha256 != sha256(data))
    throw Error(path + " does not match its card " + beside +
                ": the plan is cut off, damaged or from another build. Run pidnet-build-engine again");
  if (card.outputs == 1)
    throw Error(path + " has one class and no background, so its masks would be empty. Run "
                       "pidnet-build-engine again");
  return card;
}

std::unique_ptr<Pipeline> open(const std::string& path, const Options& options) {
  std::string data = read_file(path);
  const std::string start = data.substr(0, 8);
  if (start == "PIDNETCP") return open_native(std::move(data), path, options);
  if (start.find("trt") == 1) {
    [[maybe_unused]] Card card = plan_card(data, path);
#ifdef PIDNET_TENSORRT
    return open_tensorrt(std::move(data), path, std::move(card), options);
#else
    throw Error(path + " is a plan, and this library was built without TensorRT; build it with "
                       "-DPIDNET_TENSORRT=ON");
#endif
  }
  if (start[0] != '\x08')
    throw Error(path + " is not a plan, a CPU engine or an ONNX file; make one with pidnet-export");
#ifdef PIDNET_OPENVINO
  return open_openvino(std::move(data), path, options);
#else
  throw Error(path + " is an ONNX file, and this library was built without OpenVINO; build it with "
                     "-DPIDNET_OPENVINO=ON, or compile the file with pidnet-build-engine --cpu");
#endif
}

// Running out of memory or of threads is an `Error` too.
template <typename Action>
void translate_errors(Action action) try {
  action();
} catch (const std::bad_alloc&) {
  throw Error("out of memory; use a smaller size");
} catch (const std::system_error& error) {
  throw Error(std::string(error.what()) + "; try fewer threads");
}

Image checked(Image image) {
  check_size({image.height, image.width}, "the image");
  if (!image.data) throw Error("the image's data is a null pointer");
  const std::size_t row = std::size_t(3) * image.width;
  if (image.stride == 0) image.stride = row;
  if (image.stride < row)
    throw Error("the image's stride is " + std::to_string(image.stride) + " bytes, and a row needs " +
                std::to_string(row) + "; pass three bytes a pixel, and the stride in bytes");
  return image;
}

std::uint8_t* checked(std::uint8_t* mask) {
  if (!mask) throw Error("the mask is a null pointer; pass height * width bytes");
  return mask;
}

}  // namespace

struct Segmenter::State {
  std::unique_ptr<Pipeline> pipeline;
  std::mutex mutex;
};

Segmenter::Segmenter(const std::filesystem::path& model, const Options& options)
    : state_(std::make_unique<State>()) {
  if (options.threads < 0 || options.threads > max_threads)
    throw Error("threads must be from 0 to 1024, not " + std::to_string(options.threads));
  translate_errors([&] { state_->pipeline = open(model.string(), options); });
  if (!options.precision.empty() && options.precision != precision())
    throw Error(backend() + " would run " + model.string() + " as " + precision() + ", not " +
                options.precision + "; leave the precision empty, or open another file");
}

Segmenter::Segmenter(Segmenter&&) noexcept = default;
Segmenter& Segmenter::operator=(Segmenter&&) noexcept = default;
Segmenter::~Segmenter() = default;

Segmenter::State& Segmenter::state() const {
  if (!state_) throw Error("this Segmenter has been moved from");
  return *state_;
}

Mask Segmenter::predict(const Image& image) {
  checked(image);  // before its size is allocated
  Mask mask{image.height, image.width, {}};
  translate_errors([&] { mask.ids.resize(Size{image.height, image.width}.pixels()); });
  predict(image, mask.ids.data());
  return mask;
}

void Segmenter::predict(const Image& image, std::uint8_t* mask) {
  const std::lock_guard lock(state().mutex);
  translate_errors([&] { state().pipeline->segment(checked(image), checked(mask)); });
}

void Segmenter::predict_on_device(const Image& image, std::uint8_t* mask, void* stream) {
  const std::lock_guard lock(state().mutex);
  translate_errors([&] { state().pipeline->segment_on_device(checked(image), checked(mask), stream); });
}

const std::vector<std::string>& Segmenter::classes() const { return state().pipeline->card.classes; }
const std::vector<std::array<std::uint8_t, 3>>& Segmenter::palette() const {
  return state().pipeline->card.palette;
}
const std::string& Segmenter::backend() const { return state().pipeline->backend; }
const std::string& Segmenter::precision() const { return state().pipeline->precision; }

}  // namespace pidnet
