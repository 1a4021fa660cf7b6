// Lets a few neighbouring blocks of a cluster (SM90 and newer) find their common maxima.
#pragma once

#include "convert/platform.cuh"

constexpr int kMostPeers = MOST_PEERS;

// Lies in shared memory, at the same place in each block. Each of a block's first threads has a mailbox.
// `peers` is a power of two, and the same in all the blocks of a cluster.
template <int kMailboxes>
struct Peers {
  unsigned long long barrier;  // which counts the bytes that have come
  unsigned mailboxes[kMostPeers][kMailboxes];

  // All threads call it, and then `largest`, once each.
  DEVICE void open(int peers, int threads) {
#if __CUDA_ARCH__ >= 900
    if (peers == 1) return;
    if (threadIdx.x == 0)
      asm volatile(
          "mbarrier.init.shared.b64 [%0], 1; mbarrier.arrive.expect_tx.relaxed.cta.shared.b64 _, [%0], %1;"
          "fence.mbarrier_init.release.cluster;" ::"r"(address(&barrier)), "r"(4 * peers * threads) : "memory");
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  }

  // The first `threads` of each peer post their values. Gives the largest that came to the mailbox `read`.
  DEVICE unsigned largest(unsigned value, int peers, int threads, int read) {
#if __CUDA_ARCH__ >= 900
    if (peers == 1) return value;
    asm volatile("barrier.cluster.wait;" ::: "memory");  // the others' barriers exist
    if (read >= threads) return value;
    unsigned rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    const unsigned own = rank & (peers - 1);
    UNROLL for (int i = 0; i < kMostPeers; ++i)
      if (i < peers && threadIdx.x < threads)
        asm volatile(
            "{.reg .b32 box, bar; mapa.shared::cluster.u32 box, %0, %2; mapa.shared::cluster.u32 bar, %1, %2;"
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [box], %3, [bar];}"
            ::"r"(address(&mailboxes[own][threadIdx.x])), "r"(address(&barrier)), "r"(rank - own + i), "r"(value) : "memory");
    for (int done = 0; !done;)
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.b32 %0, 1, 0, p;}" : "=r"(done) : "r"(address(&barrier)) : "memory");
    UNROLL for (int i = 0; i < kMostPeers; ++i) value = larger(value, i < peers ? mailboxes[i][read] : 0);
#endif
    return value;
  }

#if __CUDA_ARCH__ >= 900
  DEVICE static unsigned address(const void* place) { return __cvta_generic_to_shared(place); }
#endif
};
