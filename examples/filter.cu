// Two kernels that share a filter's taps, and call a function that is defined in activation.cu.
__constant__ float taps[3];
__device__ unsigned clipped;  // how many results the activation has changed

extern __device__ float activate(float x);

// y = activate(x filtered by the taps), where x is zero outside [0, n).
template <class T> __global__ void forward(T* y, const T* x, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float sum = 0;
  for (int tap = 0; tap < 3 && i + tap < n; ++tap) sum += taps[tap] * float(x[i + tap]);
  float result = activate(sum);
  if (result != sum) atomicAdd(&clipped, 1);
  y[i] = T(result);
}

// What `forward` gives inside a signal that is 1 everywhere.
__global__ void gain(float* out) { *out = activate(taps[0] + taps[1] + taps[2]); }
