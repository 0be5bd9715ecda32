// A Hopper GEMM from CUTLASS's builders, as its users write one. It reads some 300 headers.
// The entry is cutlass::device_kernel<Gemm<T>>.
#include <cute/tensor.hpp>
#include <cutlass/device_kernel.h>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

using namespace cutlass;
using cute::_1, cute::_64, cute::_128, cute::Shape;

using TileShape = Shape<_128, _128, _64>;
using Cluster = Shape<_1, _1, _1>;
constexpr int ALIGNMENT = 8;

template <class T>
using Epilogue = typename epilogue::collective::CollectiveBuilder<
    arch::Sm90, arch::OpClassTensorOp, TileShape, Cluster, epilogue::collective::EpilogueTileAuto,
    float, float, T, layout::RowMajor, ALIGNMENT, T, layout::RowMajor, ALIGNMENT,
    epilogue::TmaWarpSpecializedCooperative>::CollectiveOp;

template <class T>
using Stages =
    gemm::collective::StageCountAutoCarveout<int(sizeof(typename Epilogue<T>::SharedStorage))>;

template <class T>
using Mainloop = typename gemm::collective::CollectiveBuilder<
    arch::Sm90, arch::OpClassTensorOp, T, layout::RowMajor, ALIGNMENT, T, layout::ColumnMajor,
    ALIGNMENT, float, TileShape, Cluster, Stages<T>,
    gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;

template <class T>
using Gemm = gemm::kernel::GemmUniversal<Shape<int, int, int, int>, Mainloop<T>, Epilogue<T>>;
