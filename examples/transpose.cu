// out = the transpose of a matrix, whose tiles TMA brings to shared memory. It needs sm_90 or later.
#include <cuda/ptx>

namespace ptx = cuda::ptx;

struct alignas(128) TensorMap {
  char opaque[128];
};

template <class T, int TILE>
__global__ void transpose(T* out, const __grid_constant__ TensorMap in, int rows, int columns) {
  __shared__ alignas(128) T tile[TILE][TILE];
  __shared__ cuda::std::uint64_t landed;
  const int left = blockIdx.x * TILE, top = blockIdx.y * TILE;

  if (threadIdx.x == 0 && threadIdx.y == 0) {
    ptx::mbarrier_init(&landed, 1);
    ptx::fence_proxy_async();
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &landed,
                                   sizeof(tile));
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, tile, &in, {left, top},
                              &landed);
  }
  __syncthreads();
  while (!ptx::mbarrier_try_wait_parity(&landed, 0)) {}

  const int row = top + threadIdx.x, column = left + threadIdx.y;
  if (row < rows && column < columns) out[1ll * column * rows + row] = tile[row - top][column - left];
}
