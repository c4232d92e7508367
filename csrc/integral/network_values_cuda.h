// Where a tile's last activations k meet the sources' values, for both layouts of the values.
//
// `add` adds the tile's terms to the result. `pull_back` takes the result's gradient, adds to that
// of the values, and replaces k by its own gradient. args.h has the formulas and the padding.
#pragma once

#include "cuda/tf32.h"
#include "integral/network_half_cuda.h"

namespace fredholm::cuda {

struct ValuesShape {
  int groups;
  int fragments;  // of k
  int pitch;      // of the result

  explicit ValuesShape(const Network& net)
      : groups(static_cast<int>(net.groups)),
        fragments(static_cast<int>(ceil_div(net.last().width, kFragment))),
        pitch(fragments * kFragment + (net.per_feature ? 0 : Network::kConstantPitch)) {}

  // A point's first group, in the result or in values per feature.
  [[nodiscard]] FH_DEVICE float* of(Array array, int point) const {
    return array.as<float>() + Index{point} * groups * pitch;
  }

  template <int kPanels, class Body>
  FH_DEVICE void for_each_fragment(const Body& body) const {
#pragma unroll
    for (int f = 0; f < 2 * kPanels; ++f) {
      if (f > 0 && f >= fragments) break;
      body(f);
    }
  }
};

// Each feature has its own values, so the terms are plain float products.
template <int kPanels>
struct PerFeature {
  const Network& net;
  const ValuesShape& shape;
  const PairTile& tile;

  FH_DEVICE void add(const StageSums<kPanels>& k) const {
    tile.for_each_query([&](int query, const bool (&belongs)[2]) {
      const int own = lane_index() % 4 * 4;
      const float* values[2] = {shape.of(net.values, tile.sources[0]) + own,
                                shape.of(net.values, tile.sources[1]) + own};
      float* out = shape.of(net.out, query);
#pragma unroll 1
      for (int g = 0; g < shape.groups; ++g) {
        shape.for_each_fragment<kPanels>([&](int f) {
          Quad<float> sum{};
#pragma unroll
          for (int r = 0; r < 2; ++r) {
            if (!belongs[r]) continue;
            const Quad<float> value = ptx::read_quad(values[r] + f * kFragment);
#pragma unroll
            for (int e = 0; e < 4; ++e) sum.at[e] += tile.factors[r] * value.at[e] * k[f].at(r, e);
          }
          add_column_sums(out + f * kFragment, sum);
        });
        values[0] += shape.pitch;
        values[1] += shape.pitch;
        out += shape.pitch;
      }
    });
  }

  FH_DEVICE void pull_back(StageSums<kPanels>& k, Array grad_values) const {
#pragma unroll
    for (int f = 0; f < 2 * kPanels; ++f) {
      Sums sums{};
#pragma unroll 1
      for (int g = 0; f < shape.fragments && g < shape.groups; ++g) {
        const int at = g * shape.pitch + f * kFragment + lane_index() % 4 * 4;
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          if (!tile.has(r)) continue;
          Quad<float> grad = ptx::read_quad(shape.of(net.out, tile.queries[r]) + at);
          const Quad<float> value = ptx::read_quad(shape.of(net.values, tile.sources[r]) + at);
#pragma unroll
          for (int e = 0; e < 4; ++e) {
            grad.at[e] *= tile.factors[r];
            sums.at(r, e) += grad.at[e] * value.at[e];
            grad.at[e] *= k[f].at(r, e);
          }
          if (grad_values) ptx::add_atomically(shape.of(grad_values, tile.sources[r]) + at, grad);
        }
      }
      k[f] = sums;
    }
  }
};

// All features share the values, so one query's terms are a matrix product. It runs in TF32, which
// has the range of a float. Forward, the values go in as two parts and lose nothing.
template <Precision kFormat, int kPanels>
struct SharedValues {
  const Network& net;
  const ValuesShape& shape;
  const PairTile& tile;

  // out[16 groups, 16 features] += values^T k, with pairs 2 t and 2 t + 1 at depths t and t + 4.
  FH_DEVICE void add(const StageSums<kPanels>& k) const {
    const int g = lane_index() / 4;
    const int t = lane_index() % 4;
    StageFactors<kFormat, kPanels> transposed = {};
    shape.for_each_fragment<kPanels>([&](int f) {
      transposed[f] = Left<kFormat>::rounded(k[f]);
#pragma unroll
      for (Word& quarter : transposed[f].quarters) quarter = ptx::transpose(quarter);
    });
    tile.for_each_query([&](int query, const bool (&belongs)[2]) {
      int sources[2][2];
      float factors[2][2];
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const int r = n / 2;
        const int lane = 4 * (2 * t + n % 2);
        sources[r][n % 2] = __shfl_sync(0xffffffffU, tile.sources[r], lane);
        factors[r][n % 2] = __shfl_sync(0xffffffffU, belongs[r] ? tile.factors[r] : 0.0F, lane);
      }
#pragma unroll 1
      for (int group = g; group - g < shape.groups; group += kFragment) {
        float high[2][4];
        float low[2][4];
        float constants[2] = {};
#pragma unroll
        for (int n = 0; n < 8; ++n) {
          const int r = n / 4;
          const int e = n % 4;
          const float term = weighted(factors[r][e / 2], sources[r][e / 2], group + e % 2 * 8);
          high[r][e] = __uint_as_float(__float_as_uint(term) & 0xffffe000U);
          low[r][e] = term - high[r][e];
          constants[e % 2] += term;
        }
        float* out = shape.of(net.out, query) + group * shape.pitch;
        shape.for_each_fragment<kPanels>([&](int f) {
          Sums sums{};
#pragma unroll
          for (int m = 0; m < 4; ++m) {
            const int r = m % 2;
            const Word quarter = anew(transposed[f].quarters[m]);  // or all are unpacked ahead
            const auto entry = [&](int half) {  // another query's NaN must stay its own
              return factors[r][half] != 0 ? ptx::unpack<kFormat>(quarter, half) : 0;
            };
            ptx::mma_tf32(sums.halves[m / 2], low[r], entry(0), entry(1));
            ptx::mma_tf32(sums.halves[m / 2], high[r], entry(0), entry(1));
          }
#pragma unroll
          for (int r = 0; r < 2; ++r) {
            if (group + 8 * r >= shape.groups) continue;
            ptx::add_atomically(out + 8 * r * shape.pitch + f * kFragment + 4 * t, sums.row(r));
          }
        });
        const float half = share_pair(constants[0], constants[1], 1);
        const float total = half + from_lane(half, 2);
        if (t < 2 && group + 8 * t < shape.groups) {
          ptx::add_atomically(out + 8 * t * shape.pitch + shape.fragments * kFragment, total);
        }
      }
    });
  }

  FH_DEVICE void pull_back(StageSums<kPanels>& k, Array grad_values) const {
    if (grad_values) add_values_gradient(k, grad_values.as<float>());
#pragma unroll
    for (Sums& sums : k) sums = {};
    const int t = lane_index() % 4;
    // k[16 pairs, 16 features] += values grad, over eight groups at a time.
    tile.for_each_query([&](int query, const bool (&belongs)[2]) {
#pragma unroll 1
      for (int group = t; group - t < shape.groups; group += 8) {
        float values[4];
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          const int r = e % 2;
          values[e] = for_tf32(
              weighted(belongs[r] ? tile.factors[r] : 0, tile.sources[r], group + e / 2 * 4));
        }
        const float* grad =
            shape.of(net.out, query) + group * shape.pitch + feature_at(lane_index() / 4);
        const auto entry = [&](int further, int feature) {
          return group + further < shape.groups
                     ? for_tf32(__ldg(grad + further * shape.pitch + feature))
                     : 0;
        };
        shape.for_each_fragment<kPanels>([&](int f) {
#pragma unroll
          for (int h = 0; h < 2; ++h) {
            const int feature = f * kFragment + 2 * h;
            ptx::mma_tf32(k[f].halves[h], values, entry(0, feature), entry(4, feature));
          }
        });
      }
    });
  }

 private:
  [[nodiscard]] FH_DEVICE float weighted(float factor, int source, int group) const {
    if (factor == 0 || group >= shape.groups) return 0;
    return factor * __ldg(net.values.as<float>() + Index{source} * shape.groups + group);
  }

  // grad_values[16 pairs, 8 groups] += factor (k grad^T + the constant feature's grad).
  FH_DEVICE void add_values_gradient(const StageSums<kPanels>& k, float* grad_values) const {
    const int t = lane_index() % 4;
    tile.for_each_query([&](int query, const bool (&belongs)[2]) {
      const auto grad = [&](int group) {
        return shape.of(net.out, query) + min(group, shape.groups - 1) * shape.pitch;
      };
#pragma unroll 1
      for (int first = 0; first < shape.groups; first += 8) {
        float sums[4];
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          sums[e] = __ldg(grad(first + 2 * t + e % 2) + shape.fragments * kFragment);
        }
        const float* own = grad(first + lane_index() / 4) + 4 * t;
        shape.for_each_fragment<kPanels>([&](int f) {
          const Quad<float> quad = ptx::read_quad(own + f * kFragment);
#pragma unroll
          for (int e = 0; e < 4; e += 2) {
            ptx::mma_tf32(sums,
                          {for_tf32(k[f].at(0, e)), for_tf32(k[f].at(1, e)),
                           for_tf32(k[f].at(0, e + 1)), for_tf32(k[f].at(1, e + 1))},
                          for_tf32(quad.at[e]), for_tf32(quad.at[e + 1]));
          }
        });
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          const int group = first + 2 * t + e % 2;
          if (!belongs[e / 2] || group >= shape.groups) continue;
          ptx::add_atomically(grad_values + Index{tile.sources[e / 2]} * shape.groups + group,
                              tile.factors[e / 2] * sums[e]);
        }
      }
    });
  }
};

}  // namespace fredholm::cuda
