// The order in which the persistent clusters take their tiles. A grouped GEMM differs from a dense one
// only here: `Groups` in request.py says what it means.
#pragma once

#include "sm90/config.cuh"

constexpr int kMostGroups = kGroupAxis == kNoGroups ? 0 : MOST_GROUPS;

struct Tile {
  int p, q, group;
  int row_begin, row_end;  // the rows of the result that it may write
  int k_begin, k_end;      // in blocks
};

// The offsets, made safe, in shared memory. Entry g + 1 is where group g ends.
struct GroupTable {
  int ends[kMostGroups + 1];
  int tile_rows[kMostGroups + 1];  // along M: likewise, in rows of tiles

  // By one warp, as a running maximum and a running sum.
  DEVICE void fill(const Params& params) {
    const int lane = lane_index(), size = kGroupAxis == kGroupsAlongM ? params.p_size : params.k_blocks * kTileK;
    int end = 0, tiles = 0;
    if (lane == 0) ends[0] = tile_rows[0] = 0;
#pragma unroll 4
    for (int group = lane; group < params.groups; group += 32) ends[group + 1] = params.offsets[group];
    for (int first = 0; first < params.groups; first += 32) {
      const int group = first + lane;
      int own = max(end, group < params.groups ? min(ends[group + 1], size) : 0);
      for (int step = 1; step < 32; step *= 2) own = max(own, __shfl_up_sync(~0u, own, step));
      int start = __shfl_up_sync(~0u, own, 1);
      int sum = (own - (lane ? start : end) + kTileP - 1) / kTileP;
      for (int step = 1; step < 32; step *= 2) {
        int earlier = __shfl_up_sync(~0u, sum, step);
        sum += lane >= step ? earlier : 0;
      }
      if (group < params.groups) ends[group + 1] = own, tile_rows[group + 1] = tiles + sum;
      end = __shfl_sync(~0u, own, 31), tiles += __shfl_sync(~0u, sum, 31);
    }
  }

  DEVICE int height(int group) const { return tile_rows[group + 1] - tile_rows[group]; }

  DEVICE int group_of(int tile_row, int groups) const {
    int group = 0;
#pragma unroll 1
    for (int step = kMostGroups / 2; step > 0; step /= 2)
      if (group + step < groups && tile_rows[group + step] <= tile_row) group += step;
    return group;
  }
};

// Uneven groups make tiles of uneven cost, so after its first a cluster may take whichever tile is next.
// One thread draws that from a counter and tells its cluster. The stages keep it from getting a whole ring ahead.
struct Tickets {
  static constexpr int kHeld = kGroupAxis == kGroupsAlongM ? 16 : 1;
  static_assert(kHeld == 1 || kHeld > kMaxStages + 2);
  int2 values[kHeld];  // a tile's index, and how many of its rows lie before its group's end
  cutlass::arch::ClusterTransactionBarrier full[kHeld];

  DEVICE void init() {
    for (auto& barrier : full) barrier.init(1);
  }
  // By the first block of the cluster.
  DEVICE void send(unsigned turn, int2 value, int blocks) {
    const unsigned slot = turn % kHeld;
    for (int rank = 1; rank < blocks; ++rank) {
      full[slot].arrive_and_expect_tx(sizeof(value), rank);
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.s32 [%0], {%2, %3}, [%1];"
                   :
                   : "r"(in_block(values + slot, rank)), "r"(in_block(full + slot, rank)), "r"(value.x), "r"(value.y)
                   : "memory");
    }
    values[slot] = value;
    keep_order();
    full[slot].arrive();
  }
  DEVICE int2 receive(unsigned turn) const {
    wait(full[turn % kHeld], turn / kHeld % 2);
    return values[turn % kHeld];
  }
};

struct Scheduler {
  const Params& params;
  const GroupTable& table;
  Tickets& tickets;
  int index = cute::cluster_id_in_grid().x, rows = kTileP, turn = 0;

  DEVICE bool has_tile() const {
    int height = kGroupAxis == kGroupsAlongM ? table.tile_rows[params.groups] : params.clusters_p;
    return index < height * params.clusters_q * (kGroupAxis == kGroupsAlongK ? params.groups : 1);
  }
  DEVICE void advance() {
    if (kGroupAxis == kGroupsAlongM && params.counter) {
      const int2 ticket = tickets.receive(turn++);
      index = ticket.x, rows = ticket.y;
    } else {
      index += cute::cluster_grid_dims().x;
    }
  }
  // By each block's loading thread, before it advances.
  DEVICE void draw_ticket() const {
    if (kGroupAxis != kGroupsAlongM || !params.counter || cute::block_rank_in_cluster() != 0) return;
    const Scheduler next{params, table, tickets, int(cute::cluster_grid_dims().x) + atomicAdd(params.counter, 1)};
    const Tile tile = next.has_tile() ? next.tile() : Tile{};
    tickets.send(turn, {next.index, tile.row_end - tile.p}, params.cluster_q);
  }

  // This block's place in its cluster, whose sides are 1, 2 or 4. Groups along M have clusters one block high.
  DEVICE int rank_p() const { return cute::block_rank_in_cluster() & params.cluster_p - 1; }
  DEVICE int rank_q() const { return is_split(params) ? 0 : cute::block_rank_in_cluster() >> params.cluster_p / 2u; }

  DEVICE Tile tile() const {
    if constexpr (kGroupAxis == kGroupsAlongM) {
      int group = table.group_of(index / params.clusters_q, params.groups), before = table.tile_rows[group];
      Tile tile = in_bands(index - before * params.clusters_q, table.height(group), params.clusters_q);
      tile.group = group, tile.row_begin = table.ends[group] + tile.p, tile.row_end = table.ends[group + 1];
      // A tile that would cross the edge of P moves up instead.
      tile.p = min(tile.row_begin, params.p_size - params.p_box_rows * params.cluster_q);
      return tile;
    } else if constexpr (kGroupAxis == kGroupsAlongK) {
      int per_group = params.clusters_p * params.clusters_q, group = index / per_group;
      Tile tile = in_bands(index % per_group, params.clusters_p, params.clusters_q);
      tile.group = group, tile.k_begin = table.ends[group] / kTileK, tile.k_end = table.ends[group + 1] / kTileK;
      return tile;
    } else {
      const bool swapped = is_swapped(params);
      return in_bands(index, swapped ? params.clusters_q : params.clusters_p, swapped ? params.clusters_p : params.clusters_q);
    }
  }

 private:
  // Rows and columns are the result's. Clusters go down a band of rows and then across, so that the tiles in flight share both operands in L2.
  // Every other band is crossed backwards, starting on the part of the weight that the last one left there.
  DEVICE Tile in_bands(unsigned place, unsigned rows, unsigned columns) const {
    unsigned per_band = params.band * columns, band = quotient(place, params.per_band_inverse), within = place - band * per_band;
    unsigned top = band * params.band, height = min(params.band, rows - top);
    int column = kGroupAxis == kGroupsAlongM ? within / height : quotient(within, height < params.band ? params.last_band_inverse : params.band_inverse);
    int row = top + within - column * height;
    if (band % 2) column = columns - 1 - column;
    int p = ((is_swapped(params) ? column : row) * params.cluster_p + rank_p()) * kTileP;
    int q = ((is_swapped(params) ? row : column) * params.cluster_q + rank_q()) * kTileQ;
    return {p, q, 0, p, params.p_size, first_block(params), end_block(params)};
  }
};
