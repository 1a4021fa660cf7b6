// The worst predecessor of an overlapped launch: it lets the next kernel start at once, and copies late.
struct Params {
  long long bytes;
  const char* source;
  char* target;
};

extern "C" __global__ void late_copy(const Params params) {
  asm volatile("griddepcontrol.launch_dependents;");
  // Some 200 us in short waits, so that losing the GPU to another process cuts only one of them short.
  for (int i = 0; i < 200; ++i) {
    for (long long start = clock64(); clock64() - start < 2000;) {
    }
  }
  asm volatile("" ::: "memory");
  for (long long i = threadIdx.x; i < params.bytes; i += blockDim.x) params.target[i] = params.source[i];
}
