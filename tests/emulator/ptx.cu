// The twins of csrc/cuda/ptx.h. Each matrix instruction is one meeting of the warp.
//
// The layouts are those of the PTX manual's sections on mma.m16n8k8, mma.m16n8k16, ldmatrix,
// stmatrix and movmatrix, with lane = 4 groupID + threadID_in_group.
#include "cuda/ptx.h"

#include <array>
#include <bit>

namespace fredholm::cuda::ptx {
namespace {

std::array<long, 4> products{};  // by Precision

float from_bits(Word bits) { return std::bit_cast<float>(bits); }
Word to_bits(float x) { return std::bit_cast<Word>(x); }
Word half_of(Word word, int half) { return word >> 16 * half & 0xffffU; }

// Drops the lowest bits of a number, rounding to the nearest and to even on a tie.
Word shortened(Word bits, int dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

template <Precision kFormat>
Word narrow(float x) {
  if (std::isnan(x)) return 0x7fff;
  if (kFormat == Precision::kBfloat16) return shortened(to_bits(x), 16);
  const Word sign = std::signbit(x) ? 0x8000 : 0;
  const float size = std::fabs(x);
  if (size >= 65520) return sign | 0x7c00;
  if (size < 0x1p-14F) return sign | static_cast<Word>(std::nearbyint(size * 0x1p24F));
  return sign | shortened(to_bits(size * 0x1p-112F), 13);
}

template <Precision kFormat>
float widen(Word bits) {
  if (kFormat == Precision::kBfloat16) return from_bits(bits << 16);
  const Word rest = bits & 0x7fff;
  float size =
      rest < 0x400 ? static_cast<float>(rest) * 0x1p-24F : from_bits(rest << 13) * 0x1p112F;
  if (rest >= 0x7c00) size = from_bits(0x7f800000U | rest << 13);
  return bits >> 15 != 0 ? -size : size;
}

// One lane's share of the factors: its part of rows g and g + 8 of a, and of column g of b. The
// parts of a row and of a column have the same depths, in the same order.
template <int kEach>
struct Factors {
  float rows[2][kEach];
  float column[kEach];
};

// The first lane to go on multiplies for all, which lets the host use its vector instructions.
template <int kEach>
void accumulate(float (&c)[4], const Factors<kEach>& own, Precision precision) {
  using Row = float __attribute__((vector_size(16)));
  static Row product[16][2];
  const Factors<kEach>* lanes = emulator::meet(own);
  if (emulator::is_first_to_go_on) {
    ++products[static_cast<std::size_t>(precision)];
    Row right[4 * kEach][2];
    for (int lane = 0; lane < 32; ++lane) {
      for (int e = 0; e < kEach; ++e) {
        right[lane % 4 * kEach + e][lane / 16][lane / 4 % 4] = lanes[lane].column[e];
      }
    }
    for (int row = 0; row < 16; ++row) {
      Row sums[2] = {};
      FH_UNROLL
      for (int k = 0; k < 4 * kEach; ++k) {
        const float left = lanes[row % 8 * 4 + k / kEach].rows[row / 8][k % kEach];
        sums[0] += left * right[k][0];
        sums[1] += left * right[k][1];
      }
      product[row][0] = sums[0];
      product[row][1] = sums[1];
    }
  }
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  FH_UNROLL
  for (int i = 0; i < 4; ++i) c[i] += product[g + i / 2 * 8][t / 2][t % 2 * 2 + i % 2];
}

const Quad<Word>* meet_rows(const Word* row) {
  emulator::require_shared(row, sizeof(Quad<Word>));
  return emulator::meet(load_quad(row));
}

}  // namespace

// How many matrix instructions of a Precision have run. Tests call it through ctypes.
extern "C" __attribute__((visibility("default"))) long emulator_products(int precision) {
  return products.at(precision);
}

void mma_tf32(float (&c)[4], const float (&a)[4], float b0, float b1) {
  const auto cut = [](float x) { return from_bits(to_bits(x) & ~0x1fffU); };
  accumulate<2>(c, {{{cut(a[0]), cut(a[2])}, {cut(a[1]), cut(a[3])}}, {cut(b0), cut(b1)}},
                Precision::kTf32);
}

template <Precision kFormat>
void mma(float (&c)[4], const Word (&a)[4], Word b0, Word b1) {
  Factors<4> own{};
  for (int e = 0; e < 4; ++e) {
    own.rows[0][e] = unpack<kFormat>(e < 2 ? a[0] : a[2], e % 2);
    own.rows[1][e] = unpack<kFormat>(e < 2 ? a[1] : a[3], e % 2);
    own.column[e] = unpack<kFormat>(e < 2 ? b0 : b1, e % 2);
  }
  accumulate(c, own, kFormat);
}

void load_matrices(Word (&to)[4], const Word* row) {
  const Quad<Word>* rows = meet_rows(row);
  for (int m = 0; m < 4; ++m) to[m] = rows[8 * m + lane_index() / 4].at[lane_index() % 4];
}

void load_transposes(Word (&to)[4], const Word* row) {
  const Quad<Word>* rows = meet_rows(row);
  const int g = lane_index() / 4;
  for (int m = 0; m < 4; ++m) {
    const Quad<Word>* two = rows + 8 * m + lane_index() % 4 * 2;
    to[m] = half_of(two[0].at[g / 2], g % 2) | half_of(two[1].at[g / 2], g % 2) << 16;
  }
}

void store_matrices(Word* to, const Word (&from)[4]) {
  emulator::require_shared(to, 32 * sizeof(Quad<Word>));
  for (int m = 0; m < 4; ++m) to[32 * m + lane_index()] = from[m];
}

Word transpose(Word matrix) {
  const int g = lane_index() / 4;
  const Word* words = emulator::meet(matrix) + lane_index() % 4 * 8 + g / 2;
  return half_of(words[0], g % 2) | half_of(words[4], g % 2) << 16;
}

template <Precision kFormat>
Word pack(float low, float high) {
  return narrow<kFormat>(low) | narrow<kFormat>(high) << 16;
}

template <Precision kFormat>
float unpack(Word word, int half) {
  return widen<kFormat>(half_of(word, half));
}

template <Precision kFormat>
Word times(Word a, Word b) {
  return pack<kFormat>(unpack<kFormat>(a, 0) * unpack<kFormat>(b, 0),
                       unpack<kFormat>(a, 1) * unpack<kFormat>(b, 1));
}

// As coarse as the manual allows.
float tanh(float x) {
  return std::isnan(x) ? x : from_bits(shortened(to_bits(std::tanh(x)), 13) << 13);
}

float positive_part(float x) { return x < 0 ? 0 : x; }

Quad<float> read_quad(const float* from) { return load_quad(from); }
void add_atomically(float* to, float value) { *to += value; }
void add_atomically(float* to, const Quad<float>& quad) { add_quad(to, quad); }

#define FH_FORMAT(format)                                                \
  template void mma<format>(float (&)[4], const Word(&)[4], Word, Word); \
  template Word pack<format>(float, float);                              \
  template float unpack<format>(Word, int);                              \
  template Word times<format>(Word, Word);
FH_FORMAT(Precision::kBfloat16)
FH_FORMAT(Precision::kFloat16)

}  // namespace fredholm::cuda::ptx
