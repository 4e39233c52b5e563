// The `tensorrt` backend: a plan, in the GPU pipeline.
#include <NvInferRuntime.h>

#include <utility>

#include "gpu.hpp"

namespace pidnet {
namespace {

// TensorRT's own allocation would be for the profile's largest shape, in every session.
constexpr auto user_managed = nvinfer1::ExecutionContextAllocationStrategy::kUSER_MANAGED;

// Keeps what TensorRT reports, which it does on the calling thread, for that thread's next error.
class Logger : public nvinfer1::ILogger {
 public:
  static Logger& get() {
    static auto& logger = *new Logger;  // TensorRT keeps its first one for the whole process
    return logger;
  }
  static Error failure(const std::string& what, const std::string& advice) {
    const std::string reason = std::exchange(latest_, "");
    return Error(what + ": " + (reason.empty() ? "it gave no reason" : reason) + ". " + advice);
  }

 private:
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kERROR) latest_ = message;
  }
  static inline thread_local std::string latest_;
};

class TensorRtPipeline : public GpuPipeline {
 public:
  // The base finds the GPU first: without one, TensorRT can crash.
  TensorRtPipeline(const std::string& data, const std::string& path, Card model, int device)
      : GpuPipeline(std::move(model), device) {
    backend = "tensorrt";
    const auto current = gpu_.current();
    runtime_ = owned(nvinfer1::createInferRuntime(Logger::get()));
    if (!runtime_)
      throw Logger::failure("TensorRT cannot start", "The driver supports CUDA " + cuda::version() +
                                                         "; link a TensorRT built for that, or upgrade the driver");
    engine_ = owned(runtime_->deserializeCudaEngine(data.data(), data.size()));
    if (!engine_)
      throw Logger::failure("TensorRT " + std::to_string(getInferLibVersion()) + " cannot run " + path,
                            "It was built by " + card.plan->origin +
                                "; run pidnet-build-engine here, with the TensorRT release that this library uses");
    const auto logits = engine_->getTensorShape("logits");
    if (logits.nbDims != 4 || std::size_t(logits.d[1]) != card.classes.size())
      throw Error("the card of " + path + " does not describe it; run pidnet-build-engine again");
#ifdef TRT_MAJOR_RTX
    // RTX runs fallback kernels while it compiles those for a shape, and only it knows when to capture.
    backend_captures_ = true;
    config_ = owned(engine_->createRuntimeConfig());
    if (config_) kernels_ = owned(config_->createRuntimeCache());
    if (!kernels_ || !config_->setRuntimeCache(*kernels_) ||
        !config_->setCudaGraphStrategy(nvinfer1::CudaGraphStrategy::kWHOLE_GRAPH_CAPTURE))
      throw Logger::failure("TensorRT-RTX cannot start", "Check the plan with pidnet-bench");
    config_->setExecutionContextAllocationStrategy(user_managed);
#endif
  }

  ~TensorRtPipeline() override { drop_sessions(); }

 private:
  template <typename T>
  cuda::Owned<T*> owned(T* object) const {
    return gpu_.own(object, [](T* owned) { delete owned; });
  }

  std::function<void()> bind(const Binding& to, CUstream stream) override {
#ifdef TRT_MAJOR_RTX
    const std::shared_ptr context = owned(engine_->createExecutionContext(config_.get()));
#else
    const std::shared_ptr context = owned(engine_->createExecutionContext(user_managed));
#endif
    if (!context)
      throw cuda::OutOfMemory(Logger::failure("TensorRT cannot start", "Is the GPU out of memory?").what());
    const nvinfer1::Dims shape{4, {to.batch, to.size.height, to.size.width, 3}};
    std::size_t needed = 0;
    if (!context->setInputShape("image", shape) || !context->setTensorAddress("image", to.image) ||
        !context->setTensorAddress("logits", to.logits) ||
        (to.other && !context->setTensorAddress(card.output.c_str(), to.other)) ||
        !(needed = context->updateDeviceMemorySizeForShapes()))
      throw Logger::failure("TensorRT refused an input of " + to.size.text(), "Run pidnet-build-engine again");
    const auto activations = std::make_shared<cuda::Buffer>(gpu_, cuda::Buffer::device);
    context->setDeviceMemoryV2(activations->reserve(needed), needed);
    return [activations, context, stream] {
      if (!context->enqueueV3(stream))
        throw Logger::failure("TensorRT failed to run the plan", "Check it with pidnet-bench");
    };
  }

  cuda::Owned<nvinfer1::IRuntime*> runtime_;
  cuda::Owned<nvinfer1::ICudaEngine*> engine_;
#ifdef TRT_MAJOR_RTX
  cuda::Owned<nvinfer1::IRuntimeCache*> kernels_;  // shared by all input sizes
  cuda::Owned<nvinfer1::IRuntimeConfig*> config_;
#endif
};

}  // namespace

std::unique_ptr<Pipeline> open_tensorrt(std::string data, const std::string& path, Card card,
                                      const Options& options) {
  return std::make_unique<TensorRtPipeline>(data, path, std::move(card), options.device);
}

}  // namespace pidnet
