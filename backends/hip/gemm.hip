// The FP8 GEMM for gfx942. A workgroup computes one tile of the result over one split of K.
#include "epilogue.hip"
#include "main_loop.hip"

// Workgroups are dealt to the dies in turn, and each die has its own L2. So each die is given one unbroken
// run of tiles, and the tiles are numbered down bands of rows, which makes such a run nearly square.
INLINE Tile my_tile(const Params& p) {
  constexpr unsigned DIES = 8, BAND = 8;
  unsigned rows = ceil_div(p.m, TILE_M), columns = ceil_div(p.n, TILE_N);
  unsigned tiles = rows * columns, die = blockIdx.x % DIES;
  unsigned index = die * (tiles / DIES) + smaller(die, tiles % DIES) + blockIdx.x / DIES;
  unsigned band_start = index / (BAND * columns) * BAND, in_band = index % (BAND * columns);
  unsigned height = smaller(rows - band_start, BAND);
  return {(band_start + in_band % height) * TILE_M, in_band / height * TILE_N};
}

extern "C" __global__ __launch_bounds__(THREADS, WAVES_PER_SIMD) void gemm(Params p) {
  __shared__ union {
    Tiles tiles;
    Slab slab;
  } lds;
  Tile tile = my_tile(p);
  unsigned k = blockIdx.y * p.k_per_split;
  MainLoop loop(p, tile, lds.tiles);
  loop.run(k, smaller(k + p.k_per_split, p.k));
  store_tile(p, tile, loop.sums, lds.slab);
}

// Adds up the splits of K in their own order, so that every run gives the same bits. A thread has one quad.
extern "C" __global__ __launch_bounds__(THREADS) void join_splits(Params p) {
  unsigned quads = ceil_div(p.n, 4), index = blockIdx.x * THREADS + threadIdx.x;
  unsigned row = index / quads, column = index % quads * 4;
  if (row >= p.m) return;
  Quad sum = 0;
  _Pragma("unroll 4") for (int split = 0; split < p.splits; ++split) sum += partial(p, split, row, column);
  Epilogue(p, column).store(row, sum);
}
