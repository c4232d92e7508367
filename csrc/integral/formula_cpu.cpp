// Sums a formula over pairs, by interpreting its instructions on blocks that stay in L1.
//
// Without a graph, a block's rows are sources and its vectors run along the queries. Dot products
// of the points' blocks, and the sums of those blocks, are then products of matrices. On a graph, a
// block is a run of edges. One dispatch serves hundreds of pairs either way.
#include "integral/formula_cpu.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "cpu/gemm.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"

namespace fredholm::FH_ISA {
namespace {

// A narrow kernel makes many subnormal results, each of which can take a hundred cycles.
#ifdef __x86_64__
struct FlushingToZero {
  const unsigned previous = _mm_getcsr();

  FlushingToZero() { _mm_setcsr(previous | _MM_FLUSH_ZERO_ON); }
  ~FlushingToZero() { _mm_setcsr(previous); }
  FlushingToZero(const FlushingToZero&) = delete;
  FlushingToZero& operator=(const FlushingToZero&) = delete;
};
#else
struct FlushingToZero {};
#endif

template <class T>
constexpr T kNoPeak = -std::numeric_limits<T>::infinity();

// Calls body(column) for the results that are multiples of a score's shares.
template <class Body>
FH_INLINE void for_results_of(const Formula& args, Index score, const Body& body) {
  const Index sums = args.out.features / args.scores - 1;
  const Index products = (args.out.width - args.out.features) / args.scores;
  for (Index k = 0; k < sums; ++k) body(args.scores + score * sums + k);
  for (Index k = 0; k < products; ++k) body(args.out.features + score * products + k);
}

// Runs instructions [begin, end) on `rows` rows. `Block` moves numbers in and out of registers.
template <class T, class Block>
void interpret(const Formula& args, const Block& block, Index begin, Index end, Index rows) {
  const Registers<T>& registers = block.registers;
  const auto* steps = args.code.instructions.as<Instruction>();
  for (const Instruction* step = steps + begin; step < steps + end; ++step) {
    T* target = registers.at(step->target);
    const T* operand = registers.at(step->operands[0].address);
    const Index first = step->places[0];
    const Index second = step->places[1];
    switch (static_cast<Opcode>(step->opcode)) {
      case Opcode::kConstant:
        for (Index k = 0; k < Registers<T>::kRow; ++k)
          target[k] = static_cast<T>(args.constants[first]);
        break;
      case Opcode::kQuery:
        block.load_query(target, first);
        break;
      case Opcode::kSource:
        block.load_source(target, first);
        break;
      case Opcode::kDot:
        block.dot(target, args.x.features + first * args.block_length,
                  args.y.features + second * args.block_length);
        break;
      case Opcode::kSkip:
        if (registers.is_zero(*step, rows)) return;
        break;
      case Opcode::kPeak:
        args.is_hard ? block.template shares<true>(target, operand, first)
                     : block.template shares<false>(target, operand, first);
        break;
      case Opcode::kSum:
        args.is_hard ? block.keep_largest(operand, registers.cursor(*step, 1), first)
                     : block.sum(operand, registers.cursor(*step, 1), first);
        break;
      case Opcode::kProduct:
        block.product(operand, args.out.features + first * args.block_length,
                      args.y.features + second * args.block_length);
        break;
      default:
        registers.compute(*step, smaller(step->rows, rows));
    }
  }
}

// A row of queries with `count` sources.
template <class T>
struct Tile {
  static constexpr Index L = kLanes<T>;
  static constexpr Index kRow = Registers<T>::kRow;
  using R = Registers<T>;

  const Formula& args;
  Registers<T> registers;
  const T* x;  // transposed, (width, kRow), like the next three
  T* sums;
  double* totals;
  T* peaks;
  const T* y = nullptr;
  Index count = 0;

  template <bool kIsHard>
  __attribute__((noinline, flatten)) void shares(T* to, const T* scores, Index score) const {
    const auto share = [](Vec<T> a, Vec<T> peak) FH_LAMBDA {
      return kIsHard ? R::hard_share(a, peak) : R::decayed(R::below(a, peak));
    };
    const Index end = count * kRow;
    T* before = peaks + score * kRow;
    Vec<T> top[R::kVectors];
    FH_UNROLL
    for (Index v = 0; v < R::kVectors; ++v) top[v] = load(before + v * L);
    for (Index at = 0; at < end; at += kRow) {
      FH_UNROLL
      for (Index v = 0; v < R::kVectors; ++v) {
        const Vec<T> a = load(scores + at + v * L);
        top[v] =
            kIsHard ? R::higher(top[v], a) : (a > top[v] ? a : top[v]);  // the shares show a NaN
      }
    }
    for (Index at = 0; at < end; at += kRow) {
      FH_UNROLL
      for (Index v = 0; v < R::kVectors; ++v)
        store(to + at + v * L, share(load(scores + at + v * L), top[v]));
    }
    for (Index v = 0; v < R::kVectors; ++v) {
      if (!Elementary<T>::any(top[v] != load(before + v * L))) continue;
      const Vec<T> scale = share(load(before + v * L), top[v]);
      store(before + v * L, top[v]);
      for_results_of(args, score, [&](Index column) FH_LAMBDA {
        const Index at = column * kRow + v * L;
        store(sums + at, load(sums + at) * scale);
        for (Index l = 0; l < L; ++l) totals[at + l] *= scale[l];
      });
    }
  }

  void keep_largest(const T* terms, typename R::Cursor factors, Index feature) const {
    T* to = sums + feature * kRow;
    for (const T* end = terms + count * kRow; terms < end; terms += kRow, factors.advance()) {
      FH_UNROLL
      for (Index v = 0; v < R::kVectors; ++v) {
        const Vec<T> term = load(terms + v * L) * factors[v];
        store(to + v * L, term > load(to + v * L) ? term : load(to + v * L));
      }
    }
  }

  void load_query(T* to, Index feature) const {
    std::memcpy(to, x + feature * kRow, kRow * sizeof(T));
  }

  void load_source(T* to, Index feature) const {
    const Index width = args.y.width;
    for (Index j = 0; j < count; ++j) store(to + j * L, broadcast(y[j * width + feature]));
  }

  void dot(T* to, Index own, Index other) const {
    const Factors<T> factors{args.block_length, y + other, args.y.width, 1, x + own * kRow, kRow};
    gemm_into<T>(to, kRow, count, kRow, factors, kOverwrite);
  }

  void sum(const T* terms, typename Registers<T>::Cursor factors, Index feature) const {
    Vec<T> totals[Registers<T>::kVectors] = {};
    for (const T* end = terms + count * kRow; terms < end; terms += kRow, factors.advance()) {
      FH_UNROLL
      for (Index v = 0; v < Registers<T>::kVectors; ++v)
        totals[v] += load(terms + v * L) * factors[v];
    }
    T* to = sums + feature * kRow;
    FH_UNROLL
    for (Index v = 0; v < Registers<T>::kVectors; ++v)
      store(to + v * L, load(to + v * L) + totals[v]);
  }

  void product(const T* coefficients, Index result, Index other) const {
    const Factors<T> factors{count, y + other, 1, args.y.width, coefficients, kRow};
    gemm_into<T>(sums + result * kRow, kRow, args.block_length, kRow, factors, kAdd);
  }
};

// A row of queries with all sources of its sample, or with the runs of its task.
struct Job {
  Run queries, runs, all;
};

Job job_at(const Formula& args, Index index, Index row) {
  if (args.blocks.tasks) {
    const Blocks::Task task = args.blocks.task(index % args.blocks.count);
    const Index first = task.queries.begin + index / args.blocks.count * row;
    return {{first, smaller(first + row, task.queries.end)}, task.runs, {}};
  }
  const Index m = args.pairs.queries;
  const Index n = args.pairs.sources;
  const Index sample = index / ceil_div(m, row);
  const Index first = sample * m + index % ceil_div(m, row) * row;
  return {{first, smaller(first + row, (sample + 1) * m)}, {0, 1}, {sample * n, (sample + 1) * n}};
}

template <class T>
void over_tiles(const Formula& args, Context& context) {
  constexpr Index kRow = Registers<T>::kRow;
  const Index jobs = args.blocks.tasks ? args.blocks.count * (Blocks::kMostQueries / kRow)
                                       : args.samples * ceil_div(args.pairs.queries, kRow);
  const Index pairs = args.samples * args.pairs.queries * args.pairs.sources;
  const int workers = count_workers(context, jobs, pairs * args.code.count);
  const PerWorker<T> memory(context, workers, args.code.vectors * kLanes<T>);
  const PerWorker<T> queries(context, workers, args.x.width * kRow);
  const LongSums<T> sums(context, workers, args.out.width * kRow);
  const PerWorker<T> peaks(context, workers, args.scores * kRow);
  if (!context.ready()) return;

  // Workers take turns, since the tiles of a causal sum grow in cost.
  parallel_for(context, workers, workers, [&](int worker, Index /*begin*/, Index /*end*/) {
    [[maybe_unused]] const FlushingToZero flushing;
    clear(memory[worker], memory.stride);
    for (Index index = worker; index < jobs && !context.interrupted(); index += workers) {
      const Job job = job_at(args, index, kRow);
      const Index first = job.queries.begin;
      const Index count = job.queries.size();
      if (count <= 0) continue;
      for (Index i = 0; i < kRow; ++i) {  // the last query fills the row
        const T* row = args.x.data.as<T>() + (first + smaller(i, count - 1)) * args.x.width;
        for (Index k = 0; k < args.x.width; ++k) queries[worker][k * kRow + i] = row[k];
      }
      for (Index k = 0; k < args.scores * kRow; ++k) peaks[worker][k] = kNoPeak<T>;
      Tile<T> tile{
          args,         {memory[worker]}, queries[worker], sums.start(worker), sums.totals(worker),
          peaks[worker]};
      interpret<T>(args, tile, 0, args.code.prologue, 1);
      for (Index run = job.runs.begin, added = 0; run < job.runs.end; ++run) {
        const Run sources = args.blocks.tasks ? args.blocks.sources(run) : job.all;
        for (Index j = sources.begin; j < sources.end; j += args.code.rows) {
          tile.y = args.y.data.as<T>() + j * args.y.width;
          tile.count = smaller(args.code.rows, sources.end - j);
          interpret<T>(args, tile, args.code.prologue, args.code.count, tile.count);
          if (context.interrupted.after(++added)) return;
          if (!args.is_hard) sums.tile_done(worker, added);
        }
      }
      std::memcpy(tile.sums, tile.peaks, args.scores * kRow * sizeof(T));
      sums.tile_done(worker, 0);
      T* out = args.out.data.as<T>() + first * args.out.width;
      sums.only(worker).read(out, 0, count, 1, args.out.width, kRow);
    }
  });
}

// `count` consecutive edges. Their queries count from the first of the worker's turn.
template <class T>
struct Edges {
  static constexpr Index L = kLanes<T>;

  const Formula& args;
  Registers<T> registers;
  const T* x;
  const T* y;
  double* sums;
  const Index* ends;  // of each query's edges, in the whole graph
  const Index* queries;
  const Index* sources;
  Index count;

  // The last edge fills its row.
  void gather(T* to, const T* from, const Index* points, Index width) const {
    for (Index e = 0; e < count; ++e) to[e] = from[points[e] * width];
    for (Index e = count; e % Registers<T>::kRow != 0; ++e) to[e] = to[count - 1];
  }

  void load_query(T* to, Index feature) const { gather(to, x + feature, queries, args.x.width); }
  void load_source(T* to, Index feature) const { gather(to, y + feature, sources, args.y.width); }

  void dot(T* to, Index own, Index other) const {
    const Index length = args.block_length;
    for (Index e = 0; e < count; ++e) {
      const T* a = x + queries[e] * args.x.width + own;
      const T* b = y + sources[e] * args.y.width + other;
      Vec<T> total{};
      for (Index r = 0; r < length; r += L)
        total += load(a + r, length - r) * load(b + r, length - r);
      to[e] = sum_lanes<T>(total);
    }
  }

  // Calls body(its sums, begin, end) for the edges of each query.
  template <class Body>
  FH_INLINE void by_query(const Body& body) const {
    for (Index begin = 0, end = 0; begin < count; begin = end) {
      end = smaller(count, ends[queries[begin]] - (sources - args.pairs.indices.as<Index>()));
      body(sums + queries[begin] * args.out.width, begin, end);
    }
  }

  template <bool kIsHard>
  void shares(T* to, const T* scores, Index score) const {
    using R = Registers<T>;
    by_query([&](double* own, Index begin, Index end) FH_LAMBDA {
      const auto before = static_cast<T>(own[score]);
      T top = before;
      for (Index e = begin; e < end; ++e) top = R::higher(top, scores[e]);
      const auto share = [top = broadcast(top)](Vec<T> a) FH_LAMBDA {
        return kIsHard ? R::hard_share(a, top) : R::decayed(R::below(a, top));
      };
      for (Index e = begin; e < end; e += L)
        store(to + e, share(load(scores + e, end - e)), end - e);
      own[score] = top;
      if (top == before) return;
      const T scale = share(broadcast(before))[0];
      for_results_of(args, score, [&](Index column) FH_LAMBDA { own[column] *= scale; });
    });
  }

  void keep_largest(const T* terms, typename Registers<T>::Cursor factors, Index feature) const {
    by_query([&](double* own, Index begin, Index end) FH_LAMBDA {
      for (Index e = begin; e < end; ++e) {
        const double term = terms[e] * factors.row[(factors.stride != 0) * e];
        own[feature] = term > own[feature] ? term : own[feature];
      }
    });
  }

  // The factors are those of the edges, or else one constant.
  void sum(const T* terms, typename Registers<T>::Cursor factors, Index feature) const {
    by_query([&](double* own, Index begin, Index end) FH_LAMBDA {
      Vec<T> total{};
      for (Index e = begin; e < end; e += L) {
        total += load(terms + e, end - e) * load(factors.row + (factors.stride != 0) * e, end - e);
      }
      own[feature] += sum_lanes<T>(total);
    });
  }

  void product(const T* coefficients, Index result, Index other) const {
    by_query([&](double* own, Index begin, Index end) FH_LAMBDA {
      for (Index r = 0; r < args.block_length; r += L) {
        const Index lanes = smaller(L, args.block_length - r);
        Vec<T> total{};
        for (Index e = begin; e < end; ++e) {
          total += coefficients[e] * load(y + sources[e] * args.y.width + other + r, lanes);
        }
        for (Index l = 0; l < lanes; ++l) own[result + r + l] += total[l];
      }
    });
  }
};

template <class T>
void over_edges(const Formula& args, Context& context) {
  constexpr Index kQueries = 64;  // in one worker's turn
  constexpr Index kRow = Registers<T>::kRow;
  const Pairs& pairs = args.pairs;
  const Index per_sample = ceil_div(pairs.queries, kQueries);
  const Index tasks = args.samples * per_sample;
  const Index most = args.code.rows * kRow;
  const int workers =
      count_workers(context, tasks, args.samples * pairs.edges * 8 * args.code.count);
  const PerWorker<T> memory(context, workers, args.code.vectors * kLanes<T>);
  const PerWorker<Index> owners(context, workers, most);
  const PerWorker<double> sums(context, workers, kQueries * args.out.width);
  if (!context.ready()) return;

  parallel_for(context, workers, workers, [&](int worker, Index /*begin*/, Index /*end*/) {
    [[maybe_unused]] const FlushingToZero flushing;
    clear(memory[worker], memory.stride);
    for (Index task = worker; task < tasks && !context.interrupted(); task += workers) {
      const Index sample = task / per_sample;
      const Index first = task % per_sample * kQueries;
      const Index count = smaller(kQueries, pairs.queries - first);
      const Index row = sample * pairs.queries + first;
      const T* x = args.x.data.as<T>() + row * args.x.width;
      const T* y = args.y.data.as<T>() + sample * pairs.sources * args.y.width;
      const Index* ends = pairs.offsets.as<Index>() + first + 1;
      Edges<T> edges{args, {memory[worker]}, x, y, sums[worker], ends, owners[worker], nullptr, 0};
      clear(sums[worker], sums.stride);
      for (Index k = 0; k < count * args.scores; ++k)
        sums[worker][k / args.scores * args.out.width + k % args.scores] = kNoPeak<double>;
      interpret<T>(args, edges, 0, args.code.prologue, 1);
      const Index end = pairs.first_edge(first + count);
      for (Index edge = pairs.first_edge(first), i = 0; edge < end; edge += most) {
        edges.sources = pairs.indices.as<Index>() + edge;
        edges.count = smaller(most, end - edge);
        for (Index e = 0; e < edges.count; ++e) {
          while (ends[i] <= edge + e) ++i;
          owners[worker][e] = i;
        }
        interpret<T>(args, edges, args.code.prologue, args.code.count, ceil_div(edges.count, kRow));
        if (context.interrupted.after(edge / most)) return;
      }
      T* out = args.out.data.as<T>() + row * args.out.width;
      for (Index k = 0; k < count * args.out.width; ++k) out[k] = static_cast<T>(sums[worker][k]);
    }
  });
}

template <class T>
void formula(const Formula& args, Context& context) {
  (args.pairs.offsets ? over_edges<T> : over_tiles<T>)(args, context);
}

}  // namespace

FH_ENTRY(Formula, formula)

}  // namespace fredholm::FH_ISA
