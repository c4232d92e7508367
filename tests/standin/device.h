// What torch asks of a device besides kernels: memory, random numbers, streams and events.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <mutex>

#include "streams.h"

namespace standin {

enum class SyncDebugMode : std::int32_t { kOff, kWarn, kError };

// Python reads and writes this as library.State.
struct State {
  std::int64_t allocated, peak;
  SyncDebugMode sync_debug_mode;
  bool capturing;
  bool poisoned;  // by a fault in a kernel, after which every call fails
  void (*on_wait)(const char* name);
  void (*on_launch)(const char* name);
};
inline State state{};
inline std::mutex accounts;
inline const c10::Device kCard(c10::kCUDA, 0);

inline void require_context() {
  TORCH_CHECK(!state.poisoned, "CUDA error: an illegal memory access was encountered");
}

inline void note_wait(const std::string& name) {
  require_context();
  TORCH_CHECK(!state.capturing, "CUDA error: operation not permitted when stream is capturing (",
              name, ")");
  if (state.on_wait != nullptr) state.on_wait(name.c_str());
  const std::string message = "called a synchronizing CUDA operation (" + name + ")";
  TORCH_CHECK(state.sync_debug_mode != SyncDebugMode::kError, message);
  if (state.sync_debug_mode == SyncDebugMode::kWarn) {
    TORCH_WARN(message);
  }
}

inline void wait(const std::string& name, const Event& event) {
  note_wait(name);
  streams->wait_for(event);
}

inline void require_card(c10::Device device) {
  TORCH_CHECK(device.index() <= 0, "CUDA error: invalid device ordinal");
}

// Host memory that counts as the card's, in the steps of torch's caching allocator.
class Block {
 public:
  static c10::DataPtr adopt(const c10::Storage& host) {
    return {const_cast<void*>(host.data()), new Block(host), release, kCard};
  }
  // None for a tensor without memory.
  static Uses* uses_of(const c10::DataPtr& memory) {
    auto* block = memory.cast_context<Block>(release);
    return block == nullptr || block->bytes_ == 0 ? nullptr : &block->uses_;
  }
  ~Block() {
    account(-bytes_);
    streams->free(uses_);
  }

 private:
  static constexpr std::int64_t kStep = 512;

  explicit Block(c10::Storage host)
      : host_(std::move(host)),
        bytes_((static_cast<std::int64_t>(host_.nbytes()) + kStep - 1) / kStep * kStep) {
    account(bytes_);
    uses_.home = Streams::current;
  }
  static void release(void* block) { delete static_cast<Block*>(block); }
  static void account(std::int64_t bytes) {
    const std::lock_guard lock(accounts);
    state.allocated += bytes;
    state.peak = std::max(state.peak, state.allocated);
  }

  c10::Storage host_;
  std::int64_t bytes_;
  Uses uses_;
};

inline void use(const c10::TensorImpl& tensor, StreamId stream, bool writes,
                const std::string& name) {
  Uses* uses = Block::uses_of(tensor.storage().data_ptr());
  if (uses != nullptr) streams->use(*uses, stream, writes, name);
}

inline void record_stream(const c10::DataPtr& memory, StreamId stream) {
  if (Uses* uses = Block::uses_of(memory)) uses->recorded.insert(stream);
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    return Block::adopt({c10::Storage::use_byte_size_t(), static_cast<std::int64_t>(bytes),
                         c10::GetCPUAllocator()});
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};
inline Allocator* const allocator = new Allocator;  // tensors outlive static objects

// As on a card, one seed gives other numbers here than on the CPU.
struct Generator final : c10::GeneratorImpl {
  static constexpr std::uint64_t kSalt = 0x9e3779b9;
  at::Generator host = at::detail::createCPUGenerator(c10::default_rng_seed_val ^ kSalt);

  Generator() : GeneratorImpl(kCard, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}
  void set_current_seed(std::uint64_t seed) override { host.set_current_seed(seed ^ kSalt); }
  std::uint64_t current_seed() const override { return host.current_seed() ^ kSalt; }
  std::uint64_t seed() override { return host.seed() ^ kSalt; }
  void set_offset(std::uint64_t offset) override { host.set_offset(offset); }
  std::uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& to) override {
    host.unsafeGetGeneratorImpl()->set_state(to);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator;
    copy->host = host.clone();
    return copy;
  }
};
inline at::Generator* const default_generator = new at::Generator;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static inline std::atomic<c10::StreamId> last = 0;

  static c10::Stream stream(c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, kCard, id);
  }
  static Event& as_event(void* event) { return *static_cast<Event*>(event); }

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kCard; }
  void setDevice(c10::Device device) const override { require_card(device); }
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Device exchangeDevice(c10::Device device) const override {
    require_card(device);
    return kCard;
  }

  c10::Stream getStream(c10::Device) const override { return stream(Streams::current); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }
  c10::Stream getNewStream(c10::Device, int) const override { return stream(++last); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return stream(++last); }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(std::exchange(Streams::current, next.id()));
  }
  bool queryStream(const c10::Stream&) const override {
    require_context();
    return true;
  }

  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& on) const override {
    record_stream(memory, on.id());
  }

  void record(void** event, const c10::Stream& on, c10::DeviceIndex,
              c10::EventFlag) const override {
    if (*event == nullptr) *event = new Event;
    as_event(*event) = streams->end_of(on.id());
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& waiting) const override {
    if (event != nullptr) streams->make_wait(waiting.id(), as_event(event));
  }
  bool queryEvent(void*) const override { return true; }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return 1e3 * (as_event(end).time - as_event(start).time);
  }

  void synchronizeStream(const c10::Stream& on) const override {
    wait("Stream.synchronize", streams->end_of(on.id()));
  }
  void synchronizeEvent(void* event) const override { wait("Event.synchronize", as_event(event)); }
  void synchronizeDevice(c10::DeviceIndex) const override {
    note_wait("synchronize");
    streams->wait_for_all();
  }
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return 1; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex current_device() const override { return 0; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  c10::Device getDeviceFromPtr(void*) const override { return kCard; }
  c10::Allocator* getCUDADeviceAllocator() const override { return allocator; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return *default_generator;
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::make_generator<Generator>();
  }
};

inline void install_device() {
  // Importing torch has fixed which object holds the hooks, so that object changes its class.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  static const auto* const guard = new Guard;  // torch uses it until the process has ended
  c10::impl::registerDeviceGuard(c10::kCUDA, guard);
  c10::SetAllocator(c10::kCUDA, allocator, /*priority=*/UINT8_MAX);
}

}  // namespace standin
