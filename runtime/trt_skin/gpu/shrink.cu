// The GPU's counterpart of trt_skin.decode.picture.shrink, for uint8 RGB with any strides.
// After a change, write shrink.ptx again with `python -m tests.gpu.ptx`.

// The source pixels that one output pixel draws on, along one axis.
struct Taps {
  int first, last;
  float first_weight, last_weight;  // those in between weigh 1

  __device__ float weight(int at) const {
    return at == first ? first_weight : at == last ? last_weight : 1.0f;
  }
};

// Positions are whole multiples of 1 / size, so that no rounding moves a border.
__device__ Taps area_taps(int at, int length, int size) {
  const long long start = (long long)at * length, stop = start + length;
  const int first = start / size, last = (stop - 1) / size;
  return {first, last, (float)((first + 1LL) * size - start) / size,
          (float)(stop - (long long)last * size) / size};
}

__device__ Taps linear_taps(int at, int length, int size) {
  const long long centre = (2LL * at + 1) * length - size;  // in steps of 1 / (2 size)
  if (centre <= 0) return {0, 0, 1.0f, 1.0f};
  const int first = centre / (2 * size);
  if (first >= length - 1) return {length - 1, length - 1, 1.0f, 1.0f};
  const float share = (float)(centre % (2 * size)) / (2 * size);
  return {first, first + 1, 1.0f - share, share};
}

// A thread for each pixel of the [size, size, 3] frame. Strides are in bytes.
extern "C" __global__ void shrink(const unsigned char* image, int height, int width,
                                  long long row_stride, long long pixel_stride,
                                  long long channel_stride, int average, unsigned char* frame,
                                  int size) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x;
  const int y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= size || y >= size) return;
  const Taps rows = average ? area_taps(y, height, size) : linear_taps(y, height, size);
  const Taps columns = average ? area_taps(x, width, size) : linear_taps(x, width, size);

  float sums[3] = {0.0f, 0.0f, 0.0f}, total = 0.0f;
  for (int row = rows.first; row <= rows.last; ++row) {
    for (int column = columns.first; column <= columns.last; ++column) {
      const float weight = rows.weight(row) * columns.weight(column);
      const unsigned char* pixel = image + row * row_stride + column * pixel_stride;
      for (int c = 0; c < 3; ++c) sums[c] += weight * pixel[c * channel_stride];
      total += weight;
    }
  }
  for (int c = 0; c < 3; ++c) {
    frame[(y * size + x) * 3 + c] = (unsigned char)(sums[c] / total + 0.5f);
  }
}
