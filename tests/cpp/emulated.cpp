// The GPU path on the emulated driver, beside the host path, around one toy network.
// This tests our arguments, ordering and clean-up, and nothing about TensorRT or a GPU.
#include <cassert>
#include <cmath>
#include <iostream>
#include <random>
#include <sstream>
#include <thread>

#include "gpu.hpp"
#include "host.hpp"
#include "tiles.hpp"

using namespace pidnet;

// Three classes, whose scores are the channels of one pixel in each stride.
void network(const Card& card, const std::uint8_t* image, Size size, float* logits) {
  for (int c = 0; c < 3; ++c)
    for (int y = 0; y < size.height; y += card.output_stride)
      for (int x = 0; x < size.width; x += card.output_stride)
        *logits++ = image[(y * size.width + x) * 3 + c] + c * 0.31f;
}

struct OnHost : HostPipeline {
  explicit OnHost(Card model) : HostPipeline(3) { card = model; }
  Logits run(const std::uint8_t* image, Size size) override {
    const Size small = card.logits_size(size);
    logits.resize(3 * small.pixels());
    network(card, image, size, logits.data());
    return Logits::planar(logits.data(), 3, small);
  }
  std::vector<float> logits;
};

bool damaged = false;
std::function<void()> on_enqueue = [] {};
std::size_t activation_bytes = 0;

struct OnGpu : GpuPipeline {
  using GpuPipeline::GpuPipeline;
  using Call = std::pair<Binding, Card>;
  void leave_graphs_to_the_backend() { backend_captures_ = true; }
  std::function<void()> bind(const Binding& binding, CUstream stream) override {
    const auto activations = std::make_shared<cuda::Buffer>(gpu_, cuda::Buffer::device);
    activations->reserve(activation_bytes);
    return [stream, activations, kept = std::make_shared<Call>(binding, card)] {
      on_enqueue();
      const CUhostFn run = [](void* data) {
        const auto& [to, card] = *static_cast<Call*>(data);
        network(card, static_cast<std::uint8_t*>(to.image), to.size, static_cast<float*>(to.logits));
        if (damaged) *static_cast<float*>(to.logits) = NAN;
        const Size small = card.logits_size(to.size);
        Workers one(1);
        if (to.other && !damaged)
          decode_mask(Logits::planar(static_cast<float*>(to.logits), 3, small),
                      {to.size, to.size, to.size}, card.align_corners, static_cast<Byte*>(to.other), one);
      };
      CU(cuLaunchHostFunc, stream, run, kept.get());
    };
  }
};

void segment(Pipeline& engine, const Image& image, Byte* mask, Location where = {}) {
  std::vector<Byte> unused;
  const Frame frame = make_frame(image, unused);
  engine.segment(frame, Placement::fit(frame.size, engine.card.size.value_or(frame.size)), mask, where);
}

// The toy network's logits are its input's bytes, so these must be equal to the last bit.
void assert_same_tiles(Pipeline& host, Pipeline& device, const Image& image) {
  std::vector<Byte> unused;
  std::vector<float> expected, found;
  tiled_logits(host, make_frame(image, unused), {64, 96}, {}, expected);
  tiled_logits(device, make_frame(image, unused), {64, 96}, {}, found);
  assert(found == expected);
}

void assert_alike(const std::uint8_t* found, const std::vector<std::uint8_t>& expected) {
  std::size_t differing = 0;
  for (std::size_t n = 0; n < expected.size(); ++n) differing += found[n] != expected[n];
  assert(differing <= expected.size() / 300);
}

void assert_refused(const std::string& words, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    assert(std::string(error.what()).find(words) != std::string::npos);
    return;
  }
  assert(false);
}

void check(const Card& card, const cuda::Gpu& gpu) {
  std::mt19937 random(0);
  OnHost host(card);
  OnGpu device(card, 0);
  const Size sizes[] = {{64, 96}, {33, 70}, {1, 1}, {90, 41}, {17, 128}, {128, 128}, {64, 96}};
  for (const Size size : sizes)
    for (const Order order : {Order::rgb, Order::bgr, Order::nv12, Order::yuyv, Order::i420}) {
      const std::size_t stride = 3 * size.width + 8;
      std::vector<std::uint8_t> pixels(stride * (size.height + 2) * 2), expected(size.pixels()), found(expected);
      for (auto& value : pixels) value = random();
      Image image{pixels.data(), (size.height + 2) / 2 * 2, (size.width + 2) / 2 * 2, stride, order};
      image.matrix = Matrix::bt709, image.roi = {1, 1, size.width, size.height};
      assert_same_tiles(host, device, image);
      segment(host, image, expected.data());
      segment(device, image, found.data());
      assert_alike(found.data(), expected);
      assert_refused("GPU memory", [&] { segment(device, image, found.data(), {true, nullptr}); });

      // The upload is still queued on the caller's stream when the engine is called.
      const auto current = gpu.current();
      cuda::Buffer staged(gpu, cuda::Buffer::pinned), in(gpu, cuda::Buffer::device), out(gpu, cuda::Buffer::device);
      std::copy(pixels.begin(), pixels.end(), staged.reserve(pixels.size()));
      image.data = in.reserve(pixels.size());
      CU(cuMemcpyHtoDAsync, cuda::address(image.data), staged.reserve(0), pixels.size(), nullptr);
      segment(device, image, out.reserve(size.pixels()), {true, nullptr});
      assert_alike(out.reserve(0), expected);
    }

  std::vector<std::uint8_t> wide(3 * 200), mask(200);
  if (!card.size) assert_refused("--max-shape", [&] { segment(device, {wide.data(), 1, 200, 600}, mask.data()); });
  damaged = true;
  assert_refused("NaN", [&] { segment(device, {wide.data(), 2, 2, 6}, mask.data()); });
  damaged = false;
  segment(device, {wide.data(), 2, 2, 6}, mask.data());
}

// Segments a green image, in which the second class wins.
void check_one(Pipeline& engine, int side) {
  std::vector<std::uint8_t> pixels(3 * side * side), mask(side * side);
  for (std::size_t n = 1; n < pixels.size(); n += 3) pixels[n] = 200;
  segment(engine, {pixels.data(), side, side, std::size_t(3) * side}, mask.data());
  assert(mask == std::vector<std::uint8_t>(mask.size(), 1));
}

// Returns how often the network is enqueued over three frames, and what is logged.
std::pair<int, std::string> three_frames(Pipeline& engine, const std::function<void()>& meanwhile) {
  int count = 0;
  std::ostringstream log;
  auto* const before = std::clog.rdbuf(log.rdbuf());
  on_enqueue = [&] {
    if (++count == 2) std::thread(meanwhile).join();  // the first is the warm-up
  };
  for (int frame = 0; frame < 3; ++frame) check_one(engine, 16);
  on_enqueue = [] {};
  std::clog.rdbuf(before);
  return {count, log.str()};
}

void check_captures(const Card& card, const cuda::Gpu& gpu) {
  OnGpu whole(card, 0), broken(card, 0), own(card, 0);
  assert(three_frames(whole, [] {}) == std::pair(2, std::string()));

  const auto [count, log] = three_frames(broken, [&] {
    const auto current = gpu.current();
    CU_FUNCTION(cuCtxSynchronize, "cuCtxSynchronize")();
  });
  assert(count == 5 && log.find("runs without one") != std::string::npos);

  own.leave_graphs_to_the_backend();
  assert(three_frames(own, [] {}) == std::pair(4, std::string()));
}

void check_the_applications_capture(const Card& card, const cuda::Gpu& gpu) {
  const auto current = gpu.current();
  CUstream stream;
  CUgraph graph;
  CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  CU(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
  std::thread([&] {
    OnGpu engine(card, 0);
    check_one(engine, 16);
  }).join();
  CU(cuStreamEndCapture, stream, &graph);
}

void check_running_out_of_memory(const Card& card, const cuda::Gpu& gpu) {
  const auto current = gpu.current();
  std::size_t spare, all;
  CU(cuMemGetInfo, &spare, &all);
  cuda::Buffer taken(gpu, cuda::Buffer::device);
  taken.reserve(spare - (3 << 20));
  OnGpu engine(card, 0);
  activation_bytes = 2 << 20;  // so that one session fits
  for (const int side : {16, 17, 16}) check_one(engine, side);
  activation_bytes = 4 << 20;
  assert_refused("out of memory", [&] { check_one(engine, 18); });
  activation_bytes = 0;
  check_one(engine, 16);
}

int main() {
  const cuda::Gpu gpu(0);
  Card card{{"a", "b", "c"}, {}, {}, {}, "fp32", "", Plan{"", "", {2, 1, 1}, {2, 128, 128}}};
  card.output_stride = 4, card.output = "logits";
  check(card, gpu);
  card.output_stride = 8, card.align_corners = true;
  for (const auto size : {std::optional<Size>(), std::optional(Size{64, 96})})
    for (const char* output : {"mask", "logits"}) card.size = size, card.output = output, check(card, gpu);
  card.size.reset();
  check_captures(card, gpu);
  check_the_applications_capture(card, gpu);
  check_running_out_of_memory(card, gpu);
  assert_refused("no GPU 1", [&] { OnGpu(card, 1); });

  const auto current = gpu.current();
  std::size_t spare, all;
  CU(cuMemGetInfo, &spare, &all);
  assert(spare == all);
}
