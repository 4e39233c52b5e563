// The GPU path on the emulated driver, beside the host path, around one toy network.
// This tests our arguments, ordering and clean-up, and nothing about TensorRT or a GPU.
#include <cassert>
#include <cmath>
#include <random>

#include "gpu.hpp"
#include "host.hpp"

using namespace pidnet;

// Three classes, whose scores are the channels of every eighth pixel.
void network(const std::uint8_t* image, Size size, float* logits) {
  for (int c = 0; c < 3; ++c)
    for (int y = 0; y < size.height; y += 8)
      for (int x = 0; x < size.width; x += 8) *logits++ = image[(y * size.width + x) * 3 + c] + c * 0.31f;
}

struct OnHost : HostEngine {
  explicit OnHost(Card model) : HostEngine(3) { card = model; }
  Logits run(const std::uint8_t* image, Size size) override {
    const Size small = size.of_logits();
    logits.resize(3 * small.pixels());
    network(image, size, logits.data());
    return {logits.data(), 3, small, std::size_t(small.width), 1, small.pixels()};
  }
  std::vector<float> logits;
};

bool damaged = false;

struct OnGpu : GpuEngine {
  using GpuEngine::GpuEngine;
  std::function<void()> bind(const Binding& binding, CUstream stream) override {
    return [stream, kept = std::make_shared<Binding>(binding)] {
      const CUhostFn run = [](void* data) {
        const auto& to = *static_cast<Binding*>(data);
        network(static_cast<std::uint8_t*>(to.image), to.size, static_cast<float*>(to.logits));
        if (damaged) *static_cast<float*>(to.logits) = NAN;
        const Size small = to.size.of_logits();
        Workers one(1);
        if (to.other && !damaged)
          decode_mask({static_cast<float*>(to.logits), 3, small, std::size_t(small.width), 1, small.pixels()},
                      static_cast<std::uint8_t*>(to.other), to.size, one);
      };
      CU(cuLaunchHostFunc, stream, run, kept.get());
    };
  }
};

void assert_alike(const std::uint8_t* found, const std::vector<std::uint8_t>& expected) {
  std::size_t differing = 0;
  for (std::size_t n = 0; n < expected.size(); ++n) differing += found[n] != expected[n];
  assert(differing <= expected.size() / 500);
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
    for (const Order order : {Order::rgb, Order::bgr}) {
      const std::size_t stride = 3 * size.width + 5;
      std::vector<std::uint8_t> pixels(stride * size.height), expected(size.pixels()), found(expected);
      for (auto& value : pixels) value = random();
      Image image{pixels.data(), size.height, size.width, stride, order};
      host.segment(image, expected.data());
      device.segment(image, found.data());
      assert_alike(found.data(), expected);
      assert_refused("GPU memory", [&] { device.segment_on_device(image, found.data(), nullptr); });

      // The upload is still queued on the caller's stream when the engine is called.
      const auto current = gpu.current();
      cuda::Buffer staged(gpu, cuda::Buffer::pinned), in(gpu, cuda::Buffer::device), out(gpu, cuda::Buffer::device);
      std::copy(pixels.begin(), pixels.end(), staged.reserve(pixels.size()));
      image.data = in.reserve(pixels.size());
      CU(cuMemcpyHtoDAsync, cuda::address(image.data), staged.reserve(0), pixels.size(), nullptr);
      device.segment_on_device(image, out.reserve(size.pixels()), nullptr);
      assert_alike(out.reserve(0), expected);
    }

  std::vector<std::uint8_t> wide(3 * 200), mask(200);
  if (!card.size) assert_refused("--max-shape", [&] { device.segment({wide.data(), 1, 200, 600}, mask.data()); });
  damaged = true;
  assert_refused("NaN", [&] { device.segment({wide.data(), 2, 2, 6}, mask.data()); });
  damaged = false;
  device.segment({wide.data(), 2, 2, 6}, mask.data());
}

int main() {
  const cuda::Gpu gpu(0);
  Card card{{"a", "b", "c"}, {}, {}, "fp32", "", Plan{"", "", {2, 1, 1}, {2, 128, 128}}};
  for (const auto size : {std::optional<Size>(), std::optional(Size{64, 96})})
    for (const char* output : {"mask", "logits"}) card.size = size, card.output = output, check(card, gpu);
  assert_refused("no GPU 1", [&] { OnGpu(card, 1); });

  const auto current = gpu.current();
  std::size_t spare, all;
  CU(cuMemGetInfo, &spare, &all);
  assert(spare == all);
}
