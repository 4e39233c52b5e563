#include <mutex>

#include "files.hpp"
#include "tiles.hpp"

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

// The size at which the network runs, or none for each image's own.
std::optional<Size> network_size(const Card& card, const Options& options, const std::string& path) {
  const Size given{options.height, options.width};
  const bool sized = !(given == Size{});
  if (sized) check_size(given, "the size");
  if (options.original_size && (sized || options.tile))
    throw Error("original_size takes the place of a size and of tiles");
  if (card.size && (options.original_size || (sized && !(given == *card.size))))
    throw Error(path + " is fixed at " + card.size->text() + "; export it at that size, or with --size dynamic");
  if (sized) return given;
  if (options.tile) return tile_size(card);
  return card.size || options.original_size ? card.size : card.trained_size;
}

}  // namespace

struct Segmenter::State {
  void segment(const Image& image, Byte* mask, float* confidence, Location where) {
    if (!mask) throw Error("the mask is a null pointer; pass height * width bytes");
    if (image.bits && where.on_device) throw Error("a frame on the GPU must have 8-bit samples");
    const std::lock_guard lock(mutex);
    const Frame frame = make_frame(image, narrowed);
    const bool aligned = pipeline->card.align_corners;
    const Placement placement = Placement::fit(frame.size, tile ? frame.size : size.value_or(frame.size));
    Logits logits{};
    if (tile) {
      logits = tiled_logits(*pipeline, frame, *size, where, blended);
      std::vector<Byte> on_host(where.on_device ? frame.size.pixels() : 0);
      decode_mask(logits, placement, aligned, where.on_device ? on_host.data() : mask, pipeline->workers);
      if (where.on_device) pipeline->upload(on_host, mask);
    } else {
      pipeline->segment(frame, placement, mask, where);
      if (confidence) logits = pipeline->logits();
    }
    if (confidence) decode_confidence(logits, placement, aligned, confidence, pipeline->workers);
  }

  std::unique_ptr<Pipeline> pipeline;
  std::optional<Size> size;
  bool tile = false;
  std::vector<Byte> narrowed;
  std::vector<float> blended;
  std::mutex mutex;
};

Segmenter::Segmenter(const std::filesystem::path& model, const Options& options)
    : state_(std::make_unique<State>()) {
  if (options.threads < 0 || options.threads > max_threads)
    throw Error("threads must be from 0 to 1024, not " + std::to_string(options.threads));
  translate_errors([&] { state_->pipeline = open(model.string(), options); });
  state_->size = network_size(state_->pipeline->card, options, model.string());
  state_->tile = options.tile;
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
  const Size size = mask_size(image);
  Mask mask{size.height, size.width, {}};
  translate_errors([&] { mask.ids.resize(size.pixels()); });
  predict(image, mask.ids.data());
  return mask;
}

void Segmenter::predict(const Image& image, std::uint8_t* mask, float* confidence) {
  translate_errors([&] { state().segment(image, mask, confidence, {}); });
}

void Segmenter::predict_on_device(const Image& image, std::uint8_t* mask, void* stream) {
  translate_errors([&] { state().segment(image, mask, nullptr, {true, stream}); });
}

const std::vector<std::string>& Segmenter::classes() const { return state().pipeline->card.classes; }
const std::vector<std::array<std::uint8_t, 3>>& Segmenter::palette() const {
  return state().pipeline->card.palette;
}
const std::string& Segmenter::backend() const { return state().pipeline->backend; }
const std::string& Segmenter::precision() const { return state().pipeline->precision; }

}  // namespace pidnet
