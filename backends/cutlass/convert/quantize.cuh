// The quantizers' kernel. Its blocks are divided among tasks, which do not depend on each other.
//
// The host defines NAME, THREADS, RESIDENT_BLOCKS, MOST_PEERS and TASKS, a list of types such as `Strips<Output<...>>`.
#include "convert/blocks.cuh"
#include "convert/segments.cuh"
#include "convert/spans.cuh"
#include "convert/strips.cuh"
#include "convert/tiles.cuh"

template <class Task, class... Others>
struct Tasks {
  static constexpr int kCount = 1 + sizeof...(Others);

  DEVICE static constexpr int shared_bytes() {
    int most = sizeof(typename Task::Shared);
    ((most = sizeof(typename Others::Shared) > most ? sizeof(typename Others::Shared) : most), ...);
    return most;
  }

  DEVICE static void run(const Params* p, unsigned block, void* shared) {
    if constexpr (kCount > 1)
      if (block >= p->blocks) return Tasks<Others...>::run(p + 1, block - p->blocks, shared);
    Task::run(*p, block, *static_cast<typename Task::Shared*>(shared));
  }
};

struct Argument {
  Params of[Tasks<TASKS>::kCount];
};

KERNEL(THREADS, RESIDENT_BLOCKS) NAME(const Argument argument) {
  __shared__ __attribute__((aligned(16))) char shared[Tasks<TASKS>::shared_bytes()];
  if (!argument.of[0].defers_next) let_next_kernel_start();  // a GEMM can set up and prefetch its weight meanwhile
  Tasks<TASKS>::run(argument.of, blockIdx.x, shared);
}
