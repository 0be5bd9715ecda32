// A stage's value for each row of W and each group of its channels, such as a scale.
//
// A row has too few of them for TMA, so in global memory they are [experts, groups, rows].
#pragma once

#include "../gemm/tile.cuh"

namespace jc::gemm {

template <class T>
struct alignas(128) GroupTable {
  static constexpr int max_groups = 8;
  static constexpr int pitch = part_rows + 16 / sizeof(T);  // puts the groups in different banks

  T boxes[2][max_groups][pitch];

  static INLINE int bytes(int groups) { return 2 * groups * pitch * sizeof(T); }

  // A box has a part's rows. Where the halves alternate, the two boxes have 256 rows in order.
  template <class C>
  INLINE void copy(const Params& params, const TensorMap& map, Barrier& full, const WorkTile& work,
                   int first_group) {
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      const int row = alternates<C>(params)
                          ? 2 * work.first_feature + box * part_rows
                          : w_row_of<C>(params, box, first_feature_of<C>(work, box));
      map.load(shared_address(boxes[box]), full, evict_normal(), row, first_group, work.expert, 0);
    }
  }

  // Where a consumer thread's values are.
  template <class C>
  class Reader {
   public:
    INLINE Reader(const Params& params, int group_shift) : group_shift(group_shift) {
#pragma unroll
      for (int part = 0; part < 2; ++part)
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const u32 own = own_row() + 8 * r;
          const u32 row =
              alternates<C>(params) ? 2 * own + half_of<C>(params, part) : part * part_rows + own;
          places[part][r] = row / part_rows * max_groups * pitch + row % part_rows +
                            (lane_id() % 4 >> group_shift) * pitch;
        }
    }

    // Those of its two rows, for its 16 of the 64 channels from `channel` on.
    INLINE uint2 read(const GroupTable& table, int part, int channel) const {
      const T* first = &table.boxes[0][channel / 16 >> group_shift][0];
      return {first[places[part][0]], first[places[part][1]]};
    }

   private:
    const int group_shift;
    u32 places[2][2];
  };

 private:
  template <class C>
  static INLINE bool alternates(const Params& params) {
    return C::gated && params.feature_step == 2;
  }
};

}  // namespace jc::gemm
