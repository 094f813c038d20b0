// The GPU's counterpart of trt_skin.decode.picture.shrink, for uint8 RGB with any strides.
// After a change, write shrink.ptx again with `python -m tests.gpu.ptx`.

// The two source pixels that a bilinear sample draws on along one axis, as offsets in bytes.
struct Taps {
  long long first, second;
  float share;  // of the second
};

// Sample `at` of `count`, spread evenly over `length` pixels.
__device__ Taps taps(int at, int count, int length, long long stride) {
  const float centre = (at + 0.5f) * length / count - 0.5f;
  if (centre <= 0.0f) return {0, 0, 0.0f};
  const int first = (int)centre;
  if (first >= length - 1) return {(length - 1) * stride, (length - 1) * stride, 0.0f};
  return {first * stride, (first + 1) * stride, centre - first};
}

__device__ float mix(float first, float second, float share) {
  return first + share * (second - first);
}

// A thread for each pixel of the [size, size, 3] frame: the mean of samples x samples bilinear ones.
extern "C" __global__ void shrink(const unsigned char* image, int height, int width,
                                  long long row_stride, long long pixel_stride,
                                  long long channel_stride, int samples, unsigned char* frame,
                                  int size) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x;
  const int y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= size || y >= size) return;

  float sums[3] = {0.0f, 0.0f, 0.0f};
  for (int down = 0; down < samples; ++down) {
    const Taps rows = taps(y * samples + down, size * samples, height, row_stride);
    for (int across = 0; across < samples; ++across) {
      const Taps columns = taps(x * samples + across, size * samples, width, pixel_stride);
      for (int c = 0; c < 3; ++c) {
        const unsigned char* upper = image + c * channel_stride + rows.first;
        const unsigned char* lower = image + c * channel_stride + rows.second;
        sums[c] += mix(mix(upper[columns.first], upper[columns.second], columns.share),
                       mix(lower[columns.first], lower[columns.second], columns.share), rows.share);
      }
    }
  }
  for (int c = 0; c < 3; ++c) {
    frame[(y * size + x) * 3 + c] = (unsigned char)(sums[c] / (samples * samples) + 0.5f);
  }
}
