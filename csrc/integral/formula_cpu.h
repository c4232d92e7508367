// The arithmetic of the formula interpreter: one instruction on one block of pairs.
#pragma once

#include <utility>

#include "cpu/elementary.h"
#include "integral/formula_args.h"

namespace fredholm::FH_ISA {

template <class T>
struct Registers {
  using V = Vec<T>;
  using E = Elementary<T>;
  static constexpr Index L = kLanes<T>;
  static constexpr Index kVectors = 4;  // in a row, enough to hide an operation's latency
  static constexpr Index kRow = kVectors * L;

  T* memory;

  [[nodiscard]] FH_INLINE T* at(Index address) const { return memory + address * L; }

  static FH_INLINE V below(V a, V b) { return a == b ? V{} : a - b; }
  static FH_INLINE V decayed(V below) { return Math<T>::exp2(below * std::numbers::log2e_v<T>); }

  // NOLINTBEGIN(misc-redundant-expression): only NaN differs from itself
  template <class Number>
  static FH_INLINE Number higher(Number a, Number b) {
    return b != b ? b : (a < b ? b : a);
  }
  static FH_INLINE V hard_share(V score, V peak) {
    return ((score >= peak) | (score != score)) ? E::all(1) : V{};
  }
  // NOLINTEND(misc-redundant-expression)

  struct Cursor {
    const T* row;
    Index row_stride, stride;

    [[nodiscard]] FH_INLINE V operator[](Index v) const { return load(row + v * stride); }
    FH_INLINE void advance() { row += row_stride; }
  };

  [[nodiscard]] FH_INLINE Cursor cursor(const Instruction& step, int operand) const {
    const Instruction::Operand& given = step.operands[operand];
    return {at(given.address), given.row_stride * L, given.stride * L};
  }

  [[nodiscard]] bool is_zero(const Instruction& step, Index rows) const {
    Cursor a = cursor(step, 0);
    V found{};
    for (Index row = 0; row < rows; ++row, a.advance()) found += (a[0] + a[1]) + (a[2] + a[3]);
    return sum_lanes<T>(found) == 0;
  }

  void compute(const Instruction& step, Index rows) const {
    const V one = E::all(1);
    // clang-format off
    switch (static_cast<Opcode>(step.opcode)) {
      case Opcode::kProducts: return add_terms(step, rows, [](V a, V b, V c) { return a * b + c; });
      case Opcode::kGaps:
        return add_terms(step, rows, [](V a, V b, V c) { return (a - b) * (a - b) + c; });
      case Opcode::kTerm: return;
      case Opcode::kSelect: return map<3>(step, rows, [](V a, V b, V c) { return a != 0 ? b : c; });
      case Opcode::kAdd: return map<2>(step, rows, [](V a, V b) { return a + b; });
      case Opcode::kSub: return map<2>(step, rows, [](V a, V b) { return a - b; });
      case Opcode::kMul: return map<2>(step, rows, [](V a, V b) { return a * b; });
      case Opcode::kDiv: return map<2>(step, rows, [](V a, V b) { return a / b; });
      case Opcode::kBelow: return map<2>(step, rows, [](V a, V b) { return below(a, b); });
      case Opcode::kShare: return map<2>(step, rows, [](V a, V b) { return decayed(below(a, b)); });
      case Opcode::kMax: return map<2>(step, rows, [](V a, V b) { return higher(a, b); });
      // NOLINTNEXTLINE(misc-redundant-expression)
      case Opcode::kMin: return map<2>(step, rows, [](V a, V b) { return b != b ? b : (b < a ? b : a); });
      case Opcode::kLt: return map<2>(step, rows, [=](V a, V b) { return a < b ? one : V{}; });
      case Opcode::kLe: return map<2>(step, rows, [=](V a, V b) { return a <= b ? one : V{}; });
      case Opcode::kEq: return map<2>(step, rows, [=](V a, V b) { return a == b ? one : V{}; });
      case Opcode::kNe: return map<2>(step, rows, [=](V a, V b) { return a != b ? one : V{}; });
      case Opcode::kPow: return map<2, 1>(step, rows, [](V a, V b) { return E::pow(a, b); });
      case Opcode::kFmod: return map<2, 1>(step, rows, [](V a, V b) { return E::fmod(a, b); });
      case Opcode::kAtan2: return map<2, 1>(step, rows, [](V a, V b) { return E::atan2(a, b); });
      case Opcode::kNeg: return map<1>(step, rows, [](V a) { return -a; });
      case Opcode::kAbs: return map<1>(step, rows, [](V a) { return Math<T>::abs(a); });
      case Opcode::kSqrt: return map<1>(step, rows, [](V a) { return Math<T>::sqrt(a); });
      case Opcode::kInverseRoot: return map<1>(step, rows, [](V a) { return Math<T>::inverse_root(a); });
      case Opcode::kExp: return map<1>(step, rows, [](V a) { return E::exp(a); });
      case Opcode::kDecay: return map<1>(step, rows, [](V a) { return E::exp(-a); });
      case Opcode::kFloor: return map<1, 1>(step, rows, [](V a) { return E::floor(a); });
      case Opcode::kRound: return map<1, 1>(step, rows, [](V a) { return E::round(a); });
      case Opcode::kExpm1: return map<1, 1>(step, rows, [](V a) { return E::expm1(a); });
      case Opcode::kLog: return map<1, 1>(step, rows, [](V a) { return E::log(a); });
      case Opcode::kLog1p: return map<1, 1>(step, rows, [](V a) { return E::log1p(a); });
      case Opcode::kSin: return map<1, 1>(step, rows, [](V a) { return E::template wave<0>(a); });
      case Opcode::kCos: return map<1, 1>(step, rows, [](V a) { return E::template wave<1>(a); });
      case Opcode::kErf: return map<1, 1>(step, rows, [](V a) { return E::erf(a); });
      case Opcode::kErfc: return map<1, 1>(step, rows, [](V a) { return E::erfc(a); });
      case Opcode::kSigmoid:
        return map<1, 1>(step, rows, [](V a) { return T(1) / (E::exp(-a) + T(1)); });
      case Opcode::kTanh:
        return map<1, 1>(step, rows, [](V a) {
          return VectorActivations<T>::template apply<Activation::kTanh>(a, 0).value;
        });
      default: return map<1>(step, rows, [](V a) { return a; });
    }
    // clang-format on
  }

 private:
  // The sums stay in registers through all terms. A block's rows come in fours, so none overruns.
  template <class Function>
  __attribute__((noinline, flatten)) void add_terms(const Instruction& step, Index rows,
                                                    Function f) const {
    constexpr Index kRows = kRegisters / 8;
    for (Index first = 0; first < rows; first += kRows) {
      V sums[kRows * kVectors] = {};
      const auto each = [&](Cursor a, Cursor b, auto update) FH_LAMBDA {
        a.row += first * a.row_stride;
        b.row += first * b.row_stride;
        FH_UNROLL
        for (Index r = 0; r < kRows; ++r, a.advance(), b.advance()) {
          FH_UNROLL
          for (Index v = 0; v < kVectors; ++v)
            sums[r * kVectors + v] = update(a[v], b[v], sums[r * kVectors + v]);
        }
      };
      each(cursor(step, 0), cursor(step, 0), [](V a, V, const V&) { return a; });
      for (const Instruction* term = &step + 1; term <= &step + step.places[0]; ++term) {
        Cursor a = cursor(*term, 0);
        Cursor b = cursor(*term, 1);
        if (a.stride == 0) std::swap(a, b);
        // Loads bound the time, and known strides let the compiler share them.
        if (a.row == b.row && a.row_stride == kRow) {
          each({a.row, kRow, L}, {a.row, kRow, L}, f);
        } else if (b.stride == 0 && a.row_stride == kRow) {
          each({a.row, kRow, L}, {b.row, b.row_stride, 0}, f);
        } else if (b.stride == 0 && a.stride != 0) {
          each({a.row, 0, L}, {b.row, b.row_stride, 0}, f);
        } else {
          each(a, b, f);
        }
      }
      FH_UNROLL
      for (Index k = 0; k < kRows * kVectors; ++k)
        store(at(step.target) + first * kRow + k * L, sums[k]);
    }
  }

  // A long function has enough work of its own, and takes one vector at a time.
  template <int kOperands, int kAtOnce = kVectors, class Function>
  __attribute__((noinline, flatten)) void map(const Instruction& step, Index rows,
                                              Function f) const {
    Cursor a = cursor(step, 0);
    Cursor b = cursor(step, 1);
    Cursor c = cursor(step, 2);
    for (T* to = at(step.target); rows > 0; --rows, a.advance(), b.advance(), c.advance()) {
#pragma GCC unroll 1
      for (Index first = 0; first < kVectors; first += kAtOnce, to += kAtOnce * L) {
        V results[kAtOnce];
        FH_UNROLL
        for (int v = 0; v < kAtOnce; ++v) {
          if constexpr (kOperands == 1) results[v] = f(a[first + v]);
          if constexpr (kOperands == 2) results[v] = f(a[first + v], b[first + v]);
          if constexpr (kOperands == 3) results[v] = f(a[first + v], b[first + v], c[first + v]);
        }
        FH_UNROLL
        for (int v = 0; v < kAtOnce; ++v) store(to + v * L, results[v]);
      }
    }
  }
};

}  // namespace fredholm::FH_ISA
