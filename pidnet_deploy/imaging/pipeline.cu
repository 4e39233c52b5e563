// The GPU's resize and mask kernels. reference.py defines their results.
// One thread computes one pixel. `make ptx` compiles this file to pipeline.ptx.

// An output position's two inputs along one axis, and the second one's weight.
struct Tap {
  int first, second;
  float weight;
};

// The input position is the fraction numerator / denominator. Integers keep it exact at any size.
__device__ inline Tap tap(int position, int source, int target, bool align_corners) {
  const int centred = (2 * position + 1) * source - target;
  const int numerator = align_corners ? position * (source - 1) : centred > 0 ? centred : 0;
  const int denominator = !align_corners ? 2 * target : target > 1 ? target - 1 : 1;
  const int first = numerator / denominator;
  return {first, first + 1 < source ? first + 1 : first,
          float(numerator - first * denominator) / float(denominator)};
}

template <typename T>
__device__ inline float sample(const T* top, const T* bottom, long long left, long long right,
                               float down, float across) {
  const float a = top[left] + down * (float(bottom[left]) - top[left]);
  const float b = top[right] + down * (float(bottom[right]) - top[right]);
  return a + across * (b - a);
}

// Strides are in bytes. For BGR, `image` points at the red channel and `channel_stride` is negative.
extern "C" __global__ void resize(const unsigned char* __restrict__ image, int height, int width,
                                  long long row_stride, long long pixel_stride,
                                  long long channel_stride, unsigned char* __restrict__ out,
                                  int out_height, int out_width) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= out_width || y >= out_height) return;
  const Tap row = tap(y, height, out_height, false), column = tap(x, width, out_width, false);
  for (int c = 0; c < 3; ++c) {
    const unsigned char* plane = image + c * channel_stride;
    const float value =
        sample(plane + row.first * row_stride, plane + row.second * row_stride,
               column.first * pixel_stride, column.second * pixel_stride, row.weight, column.weight);
    out[(y * out_width + x) * 3 + c] = (unsigned char)(value + 0.5f);
  }
}

// The argmax at the logits' own size, for `mask`. Sets `not_finite` where a value is not finite.
extern "C" __global__ void winners(const float* __restrict__ logits, int classes, int height,
                                   int width, unsigned char* __restrict__ out, int* not_finite) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= width || y >= height) return;
  float best = 0;
  int winner = 0;
  bool finite = true;
  for (int c = 0; c < classes; ++c) {
    const float value = logits[(c * height + y) * width + x];
    finite &= value >= -3.4e38f && value <= 3.4e38f;
    if (c == 0 || value > best) best = value, winner = c;
  }
  out[y * width + x] = winner;
  if (!finite) *not_finite = 1;
}

// A pixel whose four logits agree has their class, and reads no scores.
extern "C" __global__ void mask(const float* __restrict__ logits,
                                const unsigned char* __restrict__ winners, int classes, int height,
                                int width, unsigned char* __restrict__ out, int out_height,
                                int out_width, int align_corners) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= out_width || y >= out_height) return;
  const Tap row = tap(y, height, out_height, align_corners);
  const Tap column = tap(x, width, out_width, align_corners);
  const int top = row.first * width, bottom = row.second * width;
  int winner = winners[top + column.first];
  if (winner != winners[top + column.second] || winner != winners[bottom + column.first] ||
      winner != winners[bottom + column.second]) {
    float best = 0;
    for (int c = 0; c < classes; ++c) {
      const float* plane = logits + c * height * width;
      const float value =
          sample(plane + top, plane + bottom, column.first, column.second, row.weight, column.weight);
      if (c == 0 || value > best) best = value, winner = c;
    }
  }
  out[y * out_width + x] = winner;
}
