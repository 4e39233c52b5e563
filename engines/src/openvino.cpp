// The `openvino` backend: an ONNX file, cut at its logits, on the CPU.
#include <algorithm>
#include <cctype>
#include <openvino/frontend/manager.hpp>
#include <openvino/runtime/core.hpp>

#include "host.hpp"

namespace pidnet {
namespace {

class OpenVinoPipeline : public HostPipeline {
 public:
  OpenVinoPipeline(const std::string& data, const std::string& path, const Options& options)
      : HostPipeline(options.threads) {
    backend = "openvino";
    const auto whole = core_.read_model(data, ov::Tensor());
    if (!whole->has_rt_info("framework", "pidnet_card"))
      throw Error(path + " has no card; export it from its checkpoint with pidnet-export");
    card = parse_card(whole->get_rt_info<std::string>("framework", "pidnet_card"), path);
    if (whole->input().get_element_type() != ov::element::u8)
      throw Error(path + " is in DeepStream's form; export without --deepstream for this");
    const auto logits = whole->output("logits").get_node()->input_value(0);
    const auto model = std::make_shared<ov::Model>(ov::OutputVector{logits}, whole->get_parameters());

    const auto shape = model->input().get_partial_shape();
    const auto axis = [&](int n) { return shape[n].is_static() ? int(shape[n].get_length()) : 0; };
    if (shape.size() != 4 || !(Size{axis(1), axis(2)} == card.size.value_or(Size{})))
      throw Error("the card of " + path + " does not describe its graph; export it again");
    if (card.not_on_openvino)
      throw Error("OpenVINO does not reproduce the network in " + path + "; use a plan or a CPU engine");
    batch_ = std::max(axis(0), 1);

    precision = choose_precision(options.precision);
    const auto hint = precision == "bf16"   ? ov::element::bf16
                      : precision == "fp16" ? ov::element::f16
                                            : ov::element::f32;  // its own default may be BF16
    request_ = core_
                   .compile_model(model, "CPU", ov::hint::inference_precision(hint),
                                  ov::hint::performance_mode(ov::hint::PerformanceMode::LATENCY),
                                  ov::inference_num_threads(workers.count()),
                                  ov::hint::enable_cpu_pinning(false))
                   .create_infer_request();
  }

 private:
  std::string choose_precision(std::string wanted) {
    if (card.precision == "int8") return "int8";
    if (wanted.empty()) wanted = card.precision;
    std::string name = wanted;
    for (char& letter : name) letter = char(std::toupper(static_cast<unsigned char>(letter)));
    const auto able = core_.get_property("CPU", ov::device::capabilities);
    const bool half = wanted == "bf16" || wanted == "fp16";
    return half && std::count(able.begin(), able.end(), name) ? wanted : "fp32";
  }

  Logits run(const std::uint8_t* image, Size size) override {
    const Size small = card.logits_size(size);
    if (batch_ > 1) {  // a fixed batch must be filled
      padded_.resize(batch_ * 3 * size.pixels());
      std::copy_n(image, 3 * size.pixels(), padded_.begin());
      image = padded_.data();
    }
    try {
      const ov::Shape shape{batch_, std::size_t(size.height), std::size_t(size.width), 3};
      request_.set_input_tensor(ov::Tensor(ov::element::u8, shape, const_cast<std::uint8_t*>(image)));
      request_.infer();
      output_ = request_.get_output_tensor();
    } catch (const ov::Exception& error) {
      throw Error(std::string("OpenVINO failed: ") + error.what());
    }
    if (output_.get_size() != batch_ * card.outputs * small.pixels())
      throw Error("the model's card does not describe its graph; export it again");
    return Logits::planar(output_.data<float>(), card.outputs, small);
  }

  ov::Core core_;
  ov::InferRequest request_;
  ov::Tensor output_;
  std::size_t batch_ = 1;
  std::vector<std::uint8_t> padded_;
};

// OpenVINO looks for these beside its own library, and says nothing clear of a missing one.
void check_plugins() {
  const auto require = [](const std::vector<std::string>& found, const char* name, const char* file) {
    if (!std::count(found.begin(), found.end(), name))
      throw Error(std::string("OpenVINO's plugin ") + file + " is missing or cannot be loaded; copy it "
                  "beside libopenvino.so, or use a CPU engine");
  };
  require(ov::frontend::FrontEndManager().get_available_front_ends(), "onnx", "libopenvino_onnx_frontend.so");
  require(ov::Core().get_available_devices(), "CPU", "libopenvino_*_cpu_plugin.so");
}

}  // namespace

std::unique_ptr<Pipeline> open_openvino(std::string data, const std::string& path,
                                      const Options& options) {
  try {
    return std::make_unique<OpenVinoPipeline>(data, path, options);
  } catch (const ov::Exception& error) {
    check_plugins();
    throw Error(path + " is cut off, damaged or not from pidnet-export; export it again. OpenVINO "
                       "says: " + error.what());
  }
}

}  // namespace pidnet
