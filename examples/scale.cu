// y = a * x, for any floating type.
template <class T, int BLOCK>
__global__ void __launch_bounds__(BLOCK) scale(T* y, const T* x, float a, int n) {
  const int i = blockIdx.x * BLOCK + threadIdx.x;
  if (i < n) y[i] = T(a * float(x[i]));
}
