// y = x / rms(x) * weight, with a block for each row. A thread loads WIDTH elements at a time.
template <class T, int WIDTH> struct alignas(sizeof(T) * WIDTH) Pack { T at[WIDTH]; };

__device__ float warp_sum(float value) {
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

// `columns` is a multiple of WIDTH.
template <class T, int THREADS, int WIDTH>
__global__ void __launch_bounds__(THREADS) rms_norm(T* y, const T* x, const T* weight, int columns) {
  using Packed = Pack<T, WIDTH>;
  auto in = reinterpret_cast<const Packed*>(x + size_t(blockIdx.x) * columns);
  auto out = reinterpret_cast<Packed*>(y + size_t(blockIdx.x) * columns);

  float squares = 0;
  for (int i = threadIdx.x; i < columns / WIDTH; i += THREADS) {
    Packed pack = in[i];
    for (T value : pack.at) squares += float(value) * float(value);
  }
  __shared__ float of_warp[THREADS / 32];
  of_warp[threadIdx.x / 32] = warp_sum(squares);
  __syncthreads();
  squares = warp_sum(threadIdx.x % 32 < THREADS / 32 ? of_warp[threadIdx.x % 32] : 0);

  float scale = rsqrtf(squares / columns + 1e-6f);
  for (int i = threadIdx.x; i < columns / WIDTH; i += THREADS) {
    Packed pack = in[i], weights = reinterpret_cast<const Packed*>(weight)[i];
    for (int j = 0; j < WIDTH; ++j) pack.at[j] = T(float(pack.at[j]) * scale * float(weights.at[j]));
    out[i] = pack;
  }
}
