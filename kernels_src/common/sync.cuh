// Synchronisation: among warps, with the copy engine, among blocks and between kernels.
#pragma once

#include "base.cuh"

namespace jc {

// Define BARRIER_TIMEOUT_CYCLES to turn a deadlock into a trap.
template <class Condition>
INLINE void spin_until(Condition holds) {
#ifdef BARRIER_TIMEOUT_CYCLES
  for (const i64 start = clock64(); !holds();)
    if (clock64() - start > BARRIER_TIMEOUT_CYCLES) __trap();
#else
  while (!holds()) {}
#endif
}

// An mbarrier: a shared-memory barrier that counts arrivals and bytes copied.
class Barrier {
 public:
  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // One predicated instruction. After a branch, ptxas may not see that the warp is whole again.
  INLINE void arrive_if(bool condition) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }" ::
                     "r"(address()), "r"(u32(condition))
                 : "memory");
  }

  // Arrives at this barrier's twin in a block of the cluster.
  INLINE void arrive_in(int block) {
    asm volatile("{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
                 "  mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address()), "r"(block)
                 : "memory");
  }

  INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Arrives once all that this thread began with `copy_async` has landed.
  INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Keeps the phase open until those copies have landed, and is no arrival itself.
  INLINE void expect_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Returns once the phase of this parity is complete.
  INLINE void wait(u32 parity) {
    spin_until([&] { return try_wait(parity); });
  }

  INLINE u32 address() const { return shared_address(&state); }

 private:
  INLINE bool try_wait(u32 parity) {
    u32 done;
#define POLL(how)                                                                \
  asm volatile("{ .reg .pred p; mbarrier." how ".parity.shared.b64 p, [%1], %2;" \
               "  selp.b32 %0, 1, 0, p; }"                                       \
               : "=r"(done)                                                      \
               : "r"(address()), "r"(parity)                                     \
               : "memory")
    if constexpr (has_tma) POLL("try_wait"); else POLL("test_wait");
#undef POLL
    return done;
  }

  u64 state;
};

// Lets TMA and wgmma see what this thread wrote to shared memory, once a barrier has followed.
INLINE void fence_proxy_async() {
  if constexpr (has_tma) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The full and empty barriers of a ring of buffers, which producers fill and consumer warps drain.
template <int Stages>
struct Pipeline {
  Barrier full[Stages], empty[Stages];

  // A producer's or a consumer's place in the ring.
  struct Cursor {
    int stage = 0;
    u32 phase = 0;

    INLINE void advance() {
      if (++stage == Stages) {
        stage = 0;
        phase ^= 1;
      }
    }

    INLINE Cursor next() {
      const Cursor here = *this;
      advance();
      return here;
    }
  };

  // Where a cursor stands after `count` advances.
  static INLINE Cursor after(u32 count) { return {int(count % Stages), count / Stages % 2}; }

  // One thread calls this, and then the block synchronises.
  INLINE void init(int producers, int releases) {
    for (int stage = 0; stage < Stages; ++stage) {
      full[stage].init(producers);
      empty[stage].init(releases);
    }
    fence_proxy_async();
  }

  // A producer waits for a free buffer, and gets the barrier that its copies complete on.
  INLINE Barrier& acquire(Cursor at) {
    empty[at.stage].wait(at.phase ^ 1);
    return full[at.stage];
  }

  INLINE void wait(Cursor at) { full[at.stage].wait(at.phase); }

  // Lane 0 arrives for the whole warp. Where cp.async refills the buffer, compute-sanitizer's
  // racecheck takes that for a hazard, so there `each_lane` arrives.
  INLINE void release(Cursor at, bool each_lane = false) {
    __syncwarp();
    empty[at.stage].arrive_if(each_lane || lane_id() == 0);
  }

  // For buffers that every block of a cluster helps to fill.
  INLINE void release_in_cluster(Cursor at, int blocks) {
    __syncwarp();
    if (lane_id() < blocks) empty[at.stage].arrive_in(lane_id());
  }
};

// Afterwards the blocks of a cluster may use each other's barriers.
INLINE void sync_cluster() {
  __syncwarp();
  asm volatile("fence.mbarrier_init.release.cluster;"
               "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// __syncthreads for some of a block's warps. Id 0 is __syncthreads' own.
INLINE void named_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

INLINE void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

template <int Id, int Threads>
struct WarpGroupBarrier {
  static INLINE void sync() { named_sync(Id, Threads); }

  // Also tells every thread whether any of them passed true.
  static INLINE bool sync_any(bool mine) {
    u32 any;
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %1, 0;"
        "  bar.red.or.pred p, %2, %3, p; selp.b32 %0, 1, 0, p; }"
        : "=r"(any)
        : "r"(u32(mine)), "n"(Id), "n"(Threads)
        : "memory");
    return any;
  }
};

// Each of `expected` blocks calls this once. The last to do so gets true, sees all that the others
// wrote before, and leaves the counter at zero for the next launch.
INLINE bool arrive_last(u32* counter, int expected) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(expected - 1)
               : "memory");
  return before == expected - 1;
}

// A thread that acquires the sum then sees all that this one wrote before.
INLINE void add_and_release(u32* counter, u32 amount) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

INLINE u32 load_and_acquire(const u32* counter) {
  u32 now;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
  return now;
}

// Adds to a counter, and waits until other blocks have brought it to `total`. The caller then sees
// all that they wrote before. It must wait only for blocks that are running.
INLINE void add_and_wait(u32* counter, u32 amount, u32 total) {
  add_and_release(counter, amount);
  spin_until([&] { return load_and_acquire(counter) == total; });
}

// Programmatic dependent launch. Both do nothing in an ordinary launch.
// They follow the real target, whatever JC_ARCH says, since the launch does.
INLINE void wait_for_previous_kernel() {
  if constexpr (__CUDA_ARCH__ >= 900) asm volatile("griddepcontrol.wait;" ::: "memory");
}

INLINE void let_next_kernel_start() {
  if constexpr (__CUDA_ARCH__ >= 900) asm volatile("griddepcontrol.launch_dependents;");
}

}  // namespace jc
