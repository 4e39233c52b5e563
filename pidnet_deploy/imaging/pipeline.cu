// The GPU's pre-processing and mask kernels. reference.py defines their results.
// One thread computes one pixel. `make ptx` compiles this file to pipeline.ptx.

// The inputs that one output averages along an axis. An input is `unit` wide.
struct Box {
  __device__ Box(int position, int source, int target) : unit(2 * target) {
    position %= 2 * target;  // padding mirrors the image
    if (position >= target) position = 2 * target - 1 - position;
    half = source > target ? source : target;
    start = (2 * position + 1) * source - half;
    first = start > 0 ? start / unit : 0;
    last = (start + 2 * half - 1) / unit;
    if (last >= source) last = source - 1;
  }

  // The weight, out of 256, of the inputs from `first` to `index`.
  __device__ int covered(int index) const {
    return index == last ? 256 : ((unit * (index + 1) - start) * 128 + half / 2) / half;
  }

  int unit, half, start, first, last;
};

__device__ inline unsigned char to_byte(int value) {
  return value < 0 ? 0 : value >= 256 * 32 ? 255 : value >> 5;
}

// `a`, `b` and `c` point at R, G and B, or at Y, U and V. The last two share their strides, in bytes,
// and one of their samples serves 2^down rows and 2^across columns. `luma` is 0 for RGB.
extern "C" __global__ void preprocess(
    const unsigned char* __restrict__ a, const unsigned char* __restrict__ b,
    const unsigned char* __restrict__ c, long long a_row, long long a_step, long long bc_row,
    long long bc_step, int down, int across, int top, int left, int height, int width,
    int content_height, int content_width, unsigned char* __restrict__ out, int out_height,
    int out_width, int luma, int red_v, int green_u, int green_v, int blue_u, int bias) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= out_width || y >= out_height) return;
  const Box rows(y, height, content_height), columns(x, width, content_width);
  int sums[3] = {128, 128, 128};
  for (int column = columns.first, to_left = 0; column <= columns.last; ++column) {
    int parts[3] = {128, 128, 128};
    for (int row = rows.first, above = 0; row <= rows.last; ++row) {
      const int weight = rows.covered(row) - above;
      const long long shared = ((top + row) >> down) * bc_row + ((left + column) >> across) * bc_step;
      parts[0] += weight * a[(top + row) * a_row + (left + column) * a_step];
      parts[1] += weight * b[shared], parts[2] += weight * c[shared], above += weight;
    }
    const int weight = columns.covered(column) - to_left;
    for (int n = 0; n < 3; ++n) sums[n] += weight * (parts[n] >> 8);
    to_left += weight;
  }
  out += (y * out_width + x) * 3;
  if (!luma) {
    for (int n = 0; n < 3; ++n) out[n] = sums[n] >> 8;
    return;
  }
  const int grey = (((sums[0] >> 8) - 128) * luma >> 8) + bias;
  const int u = (sums[1] >> 8) - 128, v = (sums[2] >> 8) - 128;
  out[0] = to_byte(grey + (v * red_v >> 8));
  out[1] = to_byte(grey + (u * green_u >> 8) + (v * green_v >> 8));
  out[2] = to_byte(grey + (u * blue_u >> 8));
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

// The two logits on either side of a position along one axis, and the second one's weight.
struct Tap {
  __device__ Tap(float position, int length) {
    position = position < 0 ? 0 : position > length - 1 ? length - 1 : position;
    first = int(position), second = first + 1 < length ? first + 1 : first;
    weight = position - first;
  }

  int first, second;
  float weight;
};

// Pixel n lies at scale * n + offset in the logits. One whose four logits agree reads no scores.
extern "C" __global__ void mask(const float* __restrict__ logits,
                                const unsigned char* __restrict__ winners, int classes, int height,
                                int width, unsigned char* __restrict__ out, int out_height,
                                int out_width, float row_scale, float row_offset, float column_scale,
                                float column_offset) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= out_width || y >= out_height) return;
  const Tap row(row_scale * y + row_offset, height), column(column_scale * x + column_offset, width);
  const int top = row.first * width, bottom = row.second * width;
  const int corners[] = {top + column.first, top + column.second, bottom + column.first,
                         bottom + column.second};
  int winner = winners[corners[0]];
  if (winner != winners[corners[1]] || winner != winners[corners[2]] || winner != winners[corners[3]]) {
    float best = 0;
    for (int c = 0; c < classes; ++c) {
      const float* plane = logits + c * height * width;
      const float left = plane[corners[0]] + row.weight * (plane[corners[2]] - plane[corners[0]]);
      const float right = plane[corners[1]] + row.weight * (plane[corners[3]] - plane[corners[1]]);
      const float value = left + column.weight * (right - left);
      if (c == 0 || value > best) best = value, winner = c;
    }
  }
  out[y * out_width + x] = winner;
}
