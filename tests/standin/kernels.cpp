// Every torch op on the stand-in: its CPU kernel runs on CPU tensors that share the arguments'
// memory. rules.py says how each op behaves on a real card.
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <cstring>

#include "device.h"

namespace standin {
namespace {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

// These mirror the enums of rules.py.
enum class Kind : std::int32_t { kKernel, kView, kEmpty, kCopy, kIndex, kProduct, kConvolution };
enum class When : std::int32_t { kNever, kAlways, kIfGiven, kUnlessGiven, kIfOnCard, kIfFloating };

struct Condition {
  When when;
  std::int32_t deciding;  // the argument on which it depends

  [[nodiscard]] bool holds(c10::ArrayRef<IValue> args) const {
    if (when == When::kNever || when == When::kAlways) return when == When::kAlways;
    const IValue& arg = args[deciding];
    if (when == When::kIfOnCard) return arg.toTensor().is_cuda();
    if (when == When::kIfFloating) return !c10::isIntegralType(arg.toTensor().scalar_type(), true);
    const bool is_absent = arg.isNone() || (arg.isBool() && !arg.toBool()) ||
                           (arg.isTensor() && !arg.toTensor().defined());
    return is_absent == (when == When::kUnlessGiven);
  }
};

struct Rule {
  Kind kind;
  Condition waits;
  Condition varies;       // from run to run, so that deterministic algorithms refuse it
  std::uint32_t factors;  // a bit for each argument that tensor cores would round
};

template <class Function>
IValue map_tensors(const IValue& value, const Function& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& each : value.toListRef()) list.push_back(map_tensors(each, function));
  return list;
}

void copy_shape(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

// `like`, on the storage's device.
Tensor on_storage(c10::Storage storage, const Tensor& like) {
  const auto key = storage.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  const auto keys = c10::DispatchKeySet(key) |
                    (like.key_set() & c10::DispatchKeySet(c10::DispatchKey::ZeroTensor));
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  copy_shape(tensor, like);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// The card's tensors in one call, each with its alias on the host.
class Aliases {
 public:
  Tensor to_host(const Tensor& card) {
    for (const auto& pair : pairs_) {
      if (pair.card.is_same(card)) return pair.host;
    }
    pairs_.push_back({card, on_storage(host_storage(card.storage()), card)});
    return pairs_.back().host;
  }

  Tensor to_card(const Tensor& host) {
    for (const auto& pair : pairs_) {
      if (pair.host.is_same(host)) return pair.card;
    }
    for (const auto& pair : pairs_) {
      if (pair.host.is_alias_of(host)) return on_storage(pair.card.storage(), host);
    }
    const c10::Storage& memory = host.storage();
    return on_storage({c10::Storage::use_byte_size_t(), memory.nbytes(), Block::adopt(memory),
                       allocator, /*resizable=*/true},
                      host);
  }

  // A kernel may have resized its outputs.
  void write_back() const {
    for (const auto& [card, host] : pairs_) {
      if (host.storage().data() != card.storage().data()) {
        card.storage().set_data_ptr_noswap(Block::adopt(host.storage()));
        card.storage().set_nbytes(host.storage().nbytes());
      }
      if (card.sizes() != host.sizes() || card.strides() != host.strides()) copy_shape(card, host);
      if (card.is_conj() != host.is_conj()) card._set_conj(host.is_conj());
    }
  }

 private:
  struct Pair {
    Tensor card, host;
  };

  c10::Storage host_storage(const c10::Storage& card) const {
    for (const auto& pair : pairs_) {
      if (pair.card.storage().is_alias_of(card)) return pair.host.storage();
    }
    return {c10::Storage::use_byte_size_t(), card.nbytes(),
            c10::DataPtr(const_cast<void*>(card.data()), c10::kCPU), c10::GetCPUAllocator(),
            /*resizable=*/true};
  }

  std::vector<Pair> pairs_;
};

// To the nearest number with ten bits of mantissa.
Tensor rounded_to_tf32(const Tensor& factor) {
  if (factor.scalar_type() != at::kFloat && factor.scalar_type() != at::kComplexFloat) {
    return factor;
  }
  constexpr std::uint32_t kDropped = (1U << 13) - 1;
  Tensor copy = factor.clone();
  auto* numbers = static_cast<float*>(copy.data_ptr());
  const std::size_t count = copy.nbytes() / sizeof(float);
  for (float* x = numbers; x != numbers + count; ++x) {
    if (std::isnan(*x)) continue;
    std::uint32_t bits = 0;
    std::memcpy(&bits, x, sizeof bits);
    bits = (bits + kDropped / 2 + 1) & ~kDropped;
    std::memcpy(x, &bits, sizeof bits);
  }
  return copy;
}

bool is_mask(const Tensor& index) {
  return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
}

// The arguments are (self, indices) or (self, indices, values, accumulate, ...).
bool indexing_waits(c10::ArrayRef<IValue> args) {
  int count = 0, masks = 0, from_host = 0;
  for (const IValue& index : args[1].toListRef()) {
    if (index.isNone() || !index.toTensor().defined()) continue;
    ++count;
    masks += is_mask(index.toTensor());
    from_host += index.toTensor().is_cpu();
  }
  const bool puts_number = args.size() > 3 && args[2].toTensor().is_cpu();
  const bool is_masked_fill = puts_number && !args[3].toBool() && count == 1 && masks == 1;
  return from_host > 0 || (!is_masked_fill && (masks > 0 || puts_number));
}

// The arguments are (self, source, non_blocking).
bool copy_waits(c10::ArrayRef<IValue> args) {
  const Tensor &to = args[0].toTensor(), &from = args[1].toTensor();
  return to.device() != from.device() && to.numel() > 0 && !args[2].toBool();
}

class OnHost final : public c10::OperatorKernel {
 public:
  OnHost(std::string name, Rule rule) : name_(std::move(name)), rule_(rule) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) const {
    const c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
    if (rule_.kind == Kind::kView) return op.redispatchBoxed(cpu, stack);
    const auto& declared = op.schema().arguments();
    const auto args = torch::jit::last(*stack, declared.size());
    const Stack originals = args.vec();
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    Aliases aliases;
    for (std::size_t i = 0; i < declared.size(); ++i) {
      IValue& arg = torch::jit::peek(*stack, i, declared.size());
      arg = to_host(arg, declared[i], aliases);
      if ((rule_.factors >> i & 1U) != 0) arg = as_factor(arg.toTensor());
    }
    if (rule_.varies.holds(originals)) at::globalContext().alertNotDeterministic(name_ + " CUDA");
    require_context();
    for (std::size_t i = 0; i < declared.size(); ++i) note(originals[i], is_written(declared[i]));
    if (waits(originals)) wait(name_, streams->end_of(Streams::current));
    if (rule_.kind != Kind::kEmpty && state.on_launch != nullptr) state.on_launch(name_.c_str());
    const auto start = std::chrono::steady_clock::now();
    op.redispatchBoxed(cpu, stack);
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
    streams->occupy(Streams::current, spent.count(), spent.count());
    aliases.write_back();
    const auto& returned = op.schema().returns();
    for (std::size_t i = 0; i < returned.size(); ++i) {
      IValue& result = torch::jit::peek(*stack, i, returned.size());
      if (rule_.kind == Kind::kEmpty) fill_with_nan(result.toTensor().storage());
      result = rule_.kind == Kind::kCopy
                   ? originals[0]
                   : map_tensors(result, [&](const Tensor& host) { return aliases.to_card(host); });
      if (rule_.kind != Kind::kCopy && rule_.kind != Kind::kEmpty) note(result, /*writes=*/true);
    }
  }

 private:
  static bool is_written(const c10::Argument& declared) {
    return declared.alias_info() != nullptr && declared.alias_info()->isWrite();
  }

  void note(const IValue& value, bool writes) const {
    map_tensors(value, [&](const Tensor& tensor) {
      if (tensor.is_cuda()) use(*tensor.unsafeGetTensorImpl(), Streams::current, writes, name_);
      return tensor;
    });
  }

  static void fill_with_nan(const c10::Storage& memory) {
    if (memory.data() != nullptr) std::memset(memory.mutable_data(), 0xff, memory.nbytes());
  }

  IValue to_host(const IValue& arg, const c10::Argument& declared, Aliases& aliases) const {
    if (arg.isDevice()) {
      require_card(arg.toDevice());
      return c10::Device(c10::kCPU);
    }
    if (declared.name() == "generator") {
      const at::Generator generator = arg.isNone() ? *default_generator : arg.toGenerator();
      TORCH_CHECK(generator.device().is_cuda(),
                  "Expected a 'cuda' device type for generator but found 'cpu'");
      return generator.get<Generator>()->host;
    }
    const bool may_be_anywhere =
        rule_.kind == Kind::kCopy || (rule_.kind == Kind::kIndex && declared.name() == "indices");
    return map_tensors(arg, [&](const Tensor& tensor) {
      if (tensor.is_cuda()) return aliases.to_host(tensor);
      TORCH_CHECK(may_be_anywhere || (tensor.dim() == 0 && !is_written(declared)),
                  "Expected all tensors to be on the same device, but found at least two devices, "
                  "cuda:0 and ",
                  tensor.device(), "! (argument ", declared.name(), " of ", name_, ")");
      return tensor;
    });
  }

  Tensor as_factor(const Tensor& factor) const {
    TORCH_CHECK_NOT_IMPLEMENTED(factor.is_floating_point() || factor.is_complex(), name_,
                                " on CUDA is not implemented for ", factor.scalar_type());
    const auto op = rule_.kind == Kind::kProduct ? at::Float32Op::MATMUL : at::Float32Op::CONV;
    const auto allowed = at::globalContext().float32Precision(at::Float32Backend::CUDA, op);
    return allowed == at::Float32Precision::TF32 ? rounded_to_tf32(factor) : factor;
  }

  bool waits(c10::ArrayRef<IValue> args) const {
    if (rule_.kind == Kind::kCopy) return copy_waits(args);
    if (rule_.kind == Kind::kIndex) return indexing_waits(args);
    return rule_.waits.holds(args);
  }

  std::string name_;
  Rule rule_;
};

// A CUDA build of torch warns when its kernels are replaced.
struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" State* standin_install() {
  install_device();
  return &state;
}

extern "C" void standin_set_default_generator(c10::GeneratorImpl* generator) {
  *default_generator =
      at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

// For work that is no torch op. It returns what is wrong, or an empty string.
extern "C" const char* standin_use(const c10::TensorImpl* tensor, StreamId stream, bool writes,
                                   const char* name) {
  static thread_local std::string message;
  message.clear();
  try {
    use(*tensor, stream, writes, name);
  } catch (const c10::Error& error) {
    message = error.msg();
  }
  return message.c_str();
}

extern "C" void standin_occupy(StreamId stream, double seconds, double spent) {
  streams->occupy(stream, seconds, spent);
}

extern "C" void standin_record_stream(const c10::TensorImpl* tensor, StreamId stream) {
  record_stream(tensor->storage().data_ptr(), stream);
}

extern "C" void standin_register(const char* name, const Rule* rule) {
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  library->impl(name,
                torch::CppFunction::makeFromBoxedFunctor(std::make_unique<OnHost>(name, *rule)));
}

}  // namespace standin
