// The order in which the persistent clusters take their tiles.
#pragma once

#include "sm90/config.cuh"

struct Tile {
  int p, q;
};

// Clusters go down a band of rows and then across, so that the tiles in flight share both operands in L2.
// Every other band is crossed backwards, starting on the part of the weight that the last one left there.
struct Scheduler {
  const Params& params;
  int index = cute::cluster_id_in_grid().x;

  DEVICE bool has_tile() const { return index < params.clusters_p * params.clusters_q; }
  DEVICE void advance() { index += cute::cluster_grid_dims().x; }

  // This block's place in its cluster.
  DEVICE int rank_p() const { return cute::block_rank_in_cluster() % params.cluster_p; }
  DEVICE int rank_q() const { return cute::block_rank_in_cluster() / params.cluster_p; }

  DEVICE Tile tile() const {
    unsigned per_band = params.band * params.clusters_q, band = index / per_band, within = index % per_band;
    unsigned top = band * params.band, height = min(params.band, params.clusters_p - top);
    int row = top + within % height, column = within / height;
    if (band % 2) column = params.clusters_q - 1 - column;
    return {(row * params.cluster_p + rank_p()) * kTileP, (column * params.cluster_q + rank_q()) * kTileQ};
  }
};
