// Tiles of 16 pairs, and one warp's way through its share of them.
//
// On a graph, a tile is 16 consecutive edges. Over all pairs it is 16 sources with one query, and
// the next tile has the same sources, so that sums over the queries can stay in registers. Warps
// take short runs of tiles in turn, which spreads the empty half of a causal sum evenly.
#pragma once

#include "cuda/fragments.h"
#include "integral/args.h"

namespace fredholm::cuda {

// Lane 4 g + t's pairs g and g + 8. Points count through all samples.
struct PairTile {
  int queries[2], sources[2];
  float factors[2];

  // A pair of factor 0 takes no part, whatever its points hold.
  [[nodiscard]] FH_DEVICE bool has(int r) const { return factors[r] != 0; }

  // Calls body(query, whether each of this lane's pairs belongs to it) for the tile's queries.
  template <class Body>
  FH_DEVICE void for_each_query(const Body& body) const {
    unsigned upper = __ballot_sync(0xffffffffU, has(0));
    unsigned lower = __ballot_sync(0xffffffffU, has(1));
#pragma unroll 1
    do {
      const int first = __ffs(static_cast<int>(upper != 0 ? upper : lower)) - 1;
      const int query = __shfl_sync(0xffffffffU, upper != 0 ? queries[0] : queries[1], first);
      const bool belongs[2] = {has(0) && queries[0] == query, has(1) && queries[1] == query};
      body(query, belongs);
      upper &= ~__ballot_sync(0xffffffffU, belongs[0]);
      lower &= ~__ballot_sync(0xffffffffU, belongs[1]);
    } while ((upper | lower) != 0);
  }
};

// How the tiles are shared out.
struct PairRuns {
  static constexpr Index kMostPoints = Index{1} << 30;  // in all samples

  int strips;  // of 16 sources or edges, in a sample
  int length;  // of a run
  Index tiles, blocks, stride;

  PairRuns(const Network& net, Index wave, int warps)
      : strips(static_cast<int>(
            ceil_div(net.pairs.offsets ? net.pairs.edges : net.pairs.sources, kFragment))),
        tiles(net.samples * strips * (net.pairs.offsets ? 1 : net.pairs.queries)) {
    const Index longest = net.pairs.rank > 0 ? 16 : 64;
    const Index rounds = ceil_div(tiles, wave * warps * longest);
    length = static_cast<int>(ceil_div(tiles, wave * warps * rounds));
    blocks = smaller(wave, ceil_div(tiles, Index{length} * warps));
    stride = blocks * warps * length;
  }
};

class PairWalk {
 public:
  FH_DEVICE PairWalk(const PairRuns& runs, Index warp) : next_run_(warp * runs.length) {}

  // Finds the next tile that has a pair, if there is one.
  FH_DEVICE bool advance(PairTile& tile, const Pairs& pairs, const PairRuns& runs) {
#pragma unroll 1
    while (step(pairs, runs)) {
      const Index wanted = Index{strip_} * kFragment + lane_index() % kFragment;
      const Index place = smaller(wanted, (pairs.offsets ? pairs.edges : pairs.sources) - 1);
      if (pairs.offsets) find_query(pairs, place);
      const int source = static_cast<int>(pairs.offsets ? pairs.indices.as<Index>()[place] : place);
      const float factor =
          wanted == place ? pairs.factor<float>(sample_, query_, source, place) : 0;
      if (__ballot_sync(0xffffffffU, factor != 0) == 0) continue;
      const int own_query = sample_ * static_cast<int>(pairs.queries) + query_;
      const int own_source = sample_ * static_cast<int>(pairs.sources) + source;
      FH_UNROLL
      for (int r = 0; r < 2; ++r) {
        const int pair = lane_index() / 4 + 8 * r;
        tile.queries[r] = __shfl_sync(0xffffffffU, own_query, pair);
        tile.sources[r] = __shfl_sync(0xffffffffU, own_source, pair);
        tile.factors[r] = __shfl_sync(0xffffffffU, factor, pair);
      }
      return true;
    }
    return false;
  }

 private:
  FH_DEVICE bool step(const Pairs& pairs, const PairRuns& runs) {
    if (left_ == 0) {
      if (next_run_ >= runs.tiles) return false;
      Index number = next_run_;
      next_run_ += runs.stride;
      left_ = clip(runs.tiles - number, runs.length);
      query_ = pairs.offsets ? 0 : static_cast<int>(pop_digit(number, pairs.queries));
      strip_ = static_cast<int>(pop_digit(number, runs.strips));
      sample_ = static_cast<int>(number);
    } else if (pairs.offsets || ++query_ == static_cast<int>(pairs.queries)) {
      if (++strip_ == runs.strips) {
        strip_ = 0;
        ++sample_;
      }
      if (!pairs.offsets || strip_ == 0) query_ = 0;
    }
    --left_;
    return true;
  }

  // Moves on to an edge's query, in steps that double and then halve: many rows may be empty.
  FH_DEVICE void find_query(const Pairs& pairs, Index edge) {
    const auto passes = [&](int distance) {
      const bool within = distance < static_cast<int>(pairs.queries) - query_;
      if (!within || pairs.offsets.as<Index>()[query_ + distance] > edge) return false;
      query_ += distance;
      return true;
    };
    int distance = 1;
#pragma unroll 1
    while (passes(distance)) distance *= 2;
#pragma unroll 1
    while ((distance /= 2) > 0) passes(distance);
  }

  Index next_run_;
  int left_ = 0;  // tiles in this run
  int sample_ = 0;
  int strip_ = 0;
  int query_ = 0;  // on a graph, that of this lane's last edge
};

}  // namespace fredholm::cuda
