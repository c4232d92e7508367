// The arguments of the formula interpreter. ops/formula/program.py says what it sums, and
// ops/formula/schedule.py writes its instructions.
#pragma once

#include "integral/args.h"
#include "integral/blocks.h"

namespace fredholm {

// In the order of OPCODES in ops/formula/schedule.py. A truth value is 0 or 1.
enum class Opcode : std::uint8_t {
  kConstant,  // place 0 of the constants
  kQuery,     // feature place 0 of the query
  kSource,
  kDot,       // of the query's block place 0 and the source's block place 1
  kSkip,      // leaves the block if its operand is 0 throughout
  kSum,       // adds the product of two operands to the result's feature place 0
  kProduct,   // adds its operand times the source's block place 1 to the result's block place 0
  kPeak,      // raises the running peak of score place 0 to its operand, and gives that one's share
  kProducts,  // its operand plus a b for each of the terms that follow, which place 0 counts
  kGaps,      // the same with (a - b)^2
  kTerm,      // only holds a and b
  kDecay,     // exp(-a)
  kShare,     // exp(kBelow)
  kCopy,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kNeg,
  kAbs,
  kMax,
  kMin,
  kFmod,
  kFloor,
  kRound,
  kSqrt,
  kInverseRoot,
  kPow,
  kExp,
  kExpm1,
  kLog,
  kLog1p,
  kSin,
  kCos,
  kAtan2,
  kTanh,
  kSigmoid,
  kErf,
  kErfc,
  kLt,
  kLe,
  kEq,
  kNe,
  kSelect,
  kBelow  // a - b, but 0 where both are the same infinity
};

// Addresses and strides count vectors of scratch memory. A row of a register has four.
struct Instruction {
  struct Operand {
    std::int32_t address, row_stride, stride;
  };

  std::int32_t opcode;
  std::int32_t rows;    // of its result's register, where the block is full
  std::int32_t target;  // the address of that register
  std::int32_t places[2];
  Operand operands[3];
};

// (samples, points, width): each point's features, and then its blocks.
struct Rows {
  Array data;
  Index width = 0;
  Index features = 0;
};

struct Code {
  Array instructions;
  Index count = 0;
  Index prologue = 0;  // how many of them depend on no source
  Index rows = 0;      // of a block
  Index vectors = 0;   // of all registers
};

struct Formula {
  Pairs pairs;    // all of them or a graph, without keys or factors
  Blocks blocks;  // if there are any, only their pairs count, and only their queries are written
  Rows x, y, out;
  Index samples = 0;
  Index block_length = 0;
  Index scores = 0;      // whose peaks are the first features of the result
  bool is_hard = false;  // whether only the pairs at a peak count, with the largest of their terms
  Code code;
  const double* constants = nullptr;
};

// clang-format off
namespace baseline { void run(const Formula&, Context&); }
namespace avx2 { void run(const Formula&, Context&); }
namespace avx512 { void run(const Formula&, Context&); }
// clang-format on

}  // namespace fredholm
