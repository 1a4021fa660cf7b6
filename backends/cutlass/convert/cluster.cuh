// Lets a few neighbouring blocks of a cluster (SM90 and newer) find their common maxima.
#pragma once

#include "convert/platform.cuh"

constexpr int kMostPeers = MOST_PEERS;

// Lies in shared memory, at the same place in each block. The number of peers is a power of two, at least 2, and the
// same in all the blocks of a cluster. All threads call `open` and `meet`. Then each block posts a word into each of
// the first `count` slots of each peer, and some of its threads `wait`.
template <int kSlots>
struct Mailbox {
  unsigned long long barrier;  // which counts the bytes that have come
  unsigned words[kMostPeers][kSlots];

#if __CUDA_ARCH__ >= 900
  DEVICE static unsigned address(const void* place) { return __cvta_generic_to_shared(place); }

  DEVICE void open(int peers, int count) {
    if (threadIdx.x == 0)
      asm volatile(
          "mbarrier.init.shared.b64 [%0], 1; mbarrier.arrive.expect_tx.relaxed.cta.shared.b64 _, [%0], %1;"
          "fence.mbarrier_init.release.cluster;" ::"r"(address(&barrier)), "r"(4 * peers * count) : "memory");
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  // Returns once the others' barriers exist.
  DEVICE void meet() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

  DEVICE void post(int peers, int peer, int slot, unsigned value) {
    unsigned rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    const unsigned own = rank & (peers - 1);
    asm volatile(
        "{.reg .b32 word, bar; mapa.shared::cluster.u32 word, %0, %2; mapa.shared::cluster.u32 bar, %1, %2;"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [word], %3, [bar];}"
        ::"r"(address(&words[own][slot])), "r"(address(&barrier)), "r"(rank - own + peer), "r"(value) : "memory");
  }

  DEVICE void wait() {
    for (int done = 0; !done;)
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.b32 %0, 1, 0, p;}"
                   : "=r"(done) : "r"(address(&barrier)) : "memory");
  }
#else
  DEVICE void open(int, int) {}
  DEVICE void meet() {}
  DEVICE void post(int, int, int, unsigned) {}
  DEVICE void wait() {}
#endif

  // The largest of what this thread and its counterparts give. Its slot is its index.
  DEVICE unsigned largest_of_threads(unsigned value, int peers) {
    UNROLL for (int peer = 0; peer < kMostPeers; ++peer)
      if (peer < peers) post(peers, peer, threadIdx.x, value);
    wait();
    UNROLL for (int peer = 0; peer < kMostPeers; ++peer) value = larger(value, peer < peers ? words[peer][threadIdx.x] : 0);
    return value;
  }

  // The largest that any thread of kMostPeers blocks gives. Each warp has a slot, so no block needs a barrier of its own.
  DEVICE unsigned largest_of_all(unsigned value) {
    const int lane = threadIdx.x % 32, warps = blockDim.x / 32;
    value = largest_of_lanes(value, 32);
    if (lane < kMostPeers) post(kMostPeers, lane, threadIdx.x / 32, value);
    wait();
    UNROLL for (int at = 0; at < kMostPeers * kSlots; at += 32) {
      const int peer = (at + lane) / kSlots, slot = (at + lane) % kSlots;
      value = larger(value, slot < warps ? words[peer][slot] : 0);
    }
    return largest_of_lanes(value, 32);
  }
};
