// Programmatic dependent launch: a kernel starts while the one before it on the stream is finishing.
#pragma once

#include "formats.cuh"

// Until this returns the previous kernel may be writing any input and reading any output, so only
// prefetches into L2, which is coherent, may come before it.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void prefetch_into_l2(const void* place) {
#if __CUDA_ARCH__ >= 900
  asm volatile("prefetch.global.L2 [%0];" ::"l"(place));
#endif
}

// The next kernel may start once every block has said so, or has ended.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
