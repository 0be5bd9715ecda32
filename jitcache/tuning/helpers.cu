// What the autotuner itself runs on the GPU.

// Holds up a stream, so that the launches behind it are all queued before the first one starts.
__global__ void pause(unsigned long long nanoseconds) {
  auto now = [] {
    unsigned long long time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
  };
  for (auto start = now(); now() - start < nanoseconds;) {}
}

struct Differences {
  unsigned long long changed;  // elements that differ in any bit
  unsigned long long wrong;    // those of them that lie outside the tolerance
  float magnitude;             // the sum of the finite ones' absolute values
};

template <class T> __device__ double widen(T value) { return float(value); }
__device__ double widen(double value) { return value; }

template <class T> __device__ bool same_bits(T a, T b) {
  unsigned long long x = 0, y = 0;
  memcpy(&x, &a, sizeof(T));
  memcpy(&y, &b, sizeof(T));
  return x == y;
}

// Adds to `total`, which starts as zeros.
template <class T>
__global__ void compare(Differences* total, const T* actual, const T* expected,
                        unsigned long long count, double rtol, double atol) {
  Differences own = {};
  unsigned long long threads = gridDim.x * blockDim.x;
  for (unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += threads) {
    if (same_bits(actual[i], expected[i])) continue;
    double a = widen(actual[i]), e = widen(expected[i]);
    bool close = isfinite(e) ? fabs(a - e) <= atol + rtol * fabs(e) : isnan(a) && isnan(e);
    own.changed += 1;
    own.wrong += !close;
    own.magnitude += isfinite(a) ? fabs(a) : 0;
  }
  if (own.changed) {
    atomicAdd(&total->changed, own.changed);
    atomicAdd(&total->wrong, own.wrong);
    atomicAdd(&total->magnitude, own.magnitude);
  }
}
