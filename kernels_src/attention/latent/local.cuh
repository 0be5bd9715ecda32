#pragma once
#ifndef HANDOVER
#define HANDOVER 35
#endif
#ifndef PREFETCH
#define PREFETCH 0
#endif
#ifndef BULK
#define BULK 1
#endif
#ifndef PACE
#define PACE 0
#endif
#ifndef LEAD
#define LEAD 1.0f
#endif
#ifndef FIRST
#define FIRST 0
#endif
#ifndef SHALLOW
#define SHALLOW 0
#endif
#ifndef EVICT
#define EVICT 1
#endif
#ifndef SLACK
#define SLACK 8
#endif
#ifndef SPLIT_COST
#define SPLIT_COST 3
#endif
namespace jc {
INLINE bool is_complete(Barrier& b, u32 parity) {
  u32 done;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
               : "=r"(done) : "r"(b.address()), "r"(parity) : "memory");
  return done;
}
INLINE void named_arrive_if(bool condition, int id, int threads) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p bar.arrive %0, %1; }" ::"r"(id), "r"(threads), "r"(u32(condition)) : "memory");
}
INLINE void load_to_pair(const TensorMap& map, u32 destination, Barrier& done, u64 policy, int x, int y, int z, int w) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster.L2::cache_hint [%0], [%1, {%4, %5, %6, %7}], [%2], %3, %8;" ::"r"(destination),
        "l"(&map), "r"(done.address()), "h"(u16(0b11)), "r"(x), "r"(y), "r"(z), "r"(w), "l"(policy)
        : "memory");
}
INLINE void prefetch_to_l2(const void* source, u32 bytes, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(source), "r"(bytes), "l"(policy));
}
INLINE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}
INLINE void arrive_many(Barrier& b, int count) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(b.address()), "r"(count) : "memory");
}
INLINE void copy_bulk(u32 destination, const void* source, u32 bytes, Barrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(destination), "l"(source), "r"(bytes), "r"(done.address()) : "memory");
}
INLINE u32 repeat_half(u32 pair, int which) {
  u32 twice;
  asm("mov.b32 %0, {%1, %1};" : "=r"(twice) : "h"(u16(pair >> 16 * which)));
  return twice;
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending>
INLINE void wait_for_copy_groups() { asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory"); }
#ifdef TRACE
INLINE void mark(const void* scratch, int i) {
  u64 t; asm volatile("mov.u64 %0, %globaltimer;" : "=l"(t));
  if (threadIdx.x % 128 == 0) ((u64*)scratch)[blockIdx.x * 16 + i] = t;
}
#define MARK(i) mark(params.stats, i)
#else
#define MARK(i)
#endif
}
