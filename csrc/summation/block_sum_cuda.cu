// The sum of a radial profile, or of one of its derivatives, over some blocks of pairs.
//
// A thread holds one query of a task, and its sums for a few channels. The sources pass through
// shared memory in tiles, and all lanes read the same one. Missing axes count as 0. After each tile
// the sums move to totals in double precision, which keeps them short.
#include "cuda/math.h"
#include "summation/args.h"

namespace fredholm::cuda {
namespace {

template <class T, Form kForm, int kChannels>
struct BlockKernel {
  static constexpr int kThreads = Blocks::kMostQueries;
  static constexpr int kResident = kChannels == 1 && sizeof(T) == 4 ? 4 : 2;
  static constexpr int kInputs = kForm == Form::kDipole ? 3 : 1;
  static constexpr int kOutputs = kForm == Form::kGradient ? 3 : 1;
  static constexpr int kResults = kOutputs * kChannels;
  static constexpr bool kIsSingle = kInputs * kChannels == 1;  // its value follows the coordinates

  struct alignas(16) Source {
    T at[kIsSingle ? 4 : 4 + whole_quads(kInputs * kChannels)];

    FH_DEVICE T& value(int input, int c) { return at[(kIsSingle ? 3 : 4) + input * kChannels + c]; }
  };

  struct Query {
    T x[3] = {}, scale[3] = {}, factors[3] = {};
  };

  BlockSum args;
  Index groups;  // of channels

  FH_DEVICE Source source_at(Index j, Index first_channel) const {
    Source source{};
    FH_UNROLL
    for (int a = 0; a < 3; ++a) {
      if (a < args.dimension) source.at[a] = args.y.as<T>()[j * args.dimension + a];
    }
    const T* values = args.values.as<T>() + j * args.inputs() * args.channels + first_channel;
    FH_UNROLL
    for (int e = 0; e < kInputs * kChannels; ++e) {
      const int b = e / kChannels, c = e % kChannels;
      if (b < args.inputs() && first_channel + c < args.channels)
        source.value(b, c) = values[b * args.channels + c];
    }
    return source;
  }

  template <bool kIsScaled, class Function>
  FH_DEVICE void add_tile(T (&sums)[kResults], const Query& own, int count,
                          Function profile) const {
#pragma unroll(kChannels == 1 ? 4 : 1)
    for (int j = 0; j < count; ++j) {
      Source source = shared_memory<Source>()[j];
      T gaps[3], square = 0, spread = 0;
      FH_UNROLL
      for (int a = 0; a < 3; ++a) {
        gaps[a] = own.x[a] - source.at[a];
        const T scaled = kIsScaled ? gaps[a] * own.scale[a] : gaps[a];
        square += scaled * scaled;
        spread += own.factors[a] * gaps[a] * gaps[a];
      }
      const auto f = profile(square);
      FH_UNROLL
      for (int a = 0; a < kInputs * kOutputs; ++a) {
        T k = f.derivative.x * (kForm == Form::kSpread ? spread : own.factors[a] * gaps[a]);
        if constexpr (kForm == Form::kValue) k = f.value.x;
        FH_UNROLL
        for (int c = 0; c < kChannels; ++c)
          sums[a % kOutputs * kChannels + c] += k * source.value(a % kInputs, c);
      }
    }
  }

  FH_DEVICE void add_tile(T (&sums)[kResults], const Query& own, int count) const {
    if (args.profile != BlockSum::kLaplace) {
      Profiles<Math<T>>::choose(static_cast<Profile>(args.profile),
                                [&](auto profile) { add_tile<true>(sums, own, count, profile); });
    } else if (args.dimension == 2) {
      add_tile<false>(sums, own, count, Laplace<Math<T>, 2>{});
    } else {
      add_tile<false>(sums, own, count, Laplace<Math<T>, 3>{});
    }
  }

  FH_DEVICE void operator()(Index block) const {
    const Index first_channel = pop_digit(block, groups) * kChannels;
    const Blocks::Task task = args.blocks.task(block);
    const Index i = task.queries.begin + thread_index();
    Query own;
    FH_UNROLL
    for (int a = 0; a < 3; ++a) {
      if (a >= args.dimension || i >= task.queries.end) break;
      own.x[a] = args.x.as<T>()[i * args.dimension + a];
      if (args.scale) own.scale[a] = args.scale.as<T>()[a];
      if (kForm != Form::kValue) own.factors[a] = args.factors.as<T>()[a];
    }
    double totals[kResults] = {};
#pragma unroll 1
    for (Index index = task.runs.begin; index < task.runs.end; ++index) {
#pragma unroll 1
      for (Run run = args.blocks.sources(index); run.size() > 0; run.begin += kThreads) {
        const int count = clip(run.size(), kThreads);
        __syncthreads();
        if (const int j = thread_index(); j < count)
          shared_memory<Source>()[j] = source_at(run.begin + j, first_channel);
        __syncthreads();
        if (i >= task.queries.end) continue;
        T sums[kResults] = {};
        add_tile(sums, own, count);
        FH_UNROLL
        for (int r = 0; r < kResults; ++r) totals[r] += sums[r];
      }
    }
    if (i >= task.queries.end) return;
    T* out = args.out.as<T>() + i * args.outputs() * args.channels + first_channel;
    FH_UNROLL
    for (int r = 0; r < kResults; ++r) {
      const int o = r / kChannels, c = r % kChannels;
      if (o < args.outputs() && first_channel + c < args.channels)
        out[o * args.channels + c] += static_cast<T>(totals[r]);
    }
  }
};

template <class T, Form kForm, int kChannels>
void start(const BlockSum& args, const Context& context) {
  using Kernel = BlockKernel<T, kForm, kChannels>;
  const Index groups = ceil_div(args.channels, kChannels);
  const int shared = bytes_of<typename Kernel::Source>(Kernel::kThreads);
  launch(context, Kernel{args, groups}, args.blocks.count * groups, shared);
}

template <class T, Form kForm>
void start(const BlockSum& args, const Context& context) {
  constexpr int kMany = (kForm == Form::kValue ? 64 : 32) / sizeof(T);
  args.channels <= 2 ? start<T, kForm, 1>(args, context) : start<T, kForm, kMany>(args, context);
}

template <class T>
void block_sum(const BlockSum& args, Context& context) {
  switch (args.form) {
    case Form::kValue:
      return start<T, Form::kValue>(args, context);
    case Form::kGradient:
      return start<T, Form::kGradient>(args, context);
    case Form::kDipole:
      return start<T, Form::kDipole>(args, context);
    case Form::kSpread:
      return start<T, Form::kSpread>(args, context);
  }
}

}  // namespace

FH_ENTRY(BlockSum, block_sum)

}  // namespace fredholm::cuda
