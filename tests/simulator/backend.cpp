// Four pretend accelerators in host memory, registered as torch's PrivateUse1 backend.
//
// Kernels run at once, so a stream holds no work. It holds a vector clock instead: for every
// stream, how many of its operations are certain to be over before this one's next starts.
// A "lane" is a stream's index in such a clock, unique across devices.

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty_like_ops.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::IntArrayRef;
using c10::Stream;
using c10::StreamId;

constexpr auto kDeviceType = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kDispatchKeys(c10::DispatchKey::PrivateUse1);
constexpr int kDeviceCount = 4;
constexpr int kPooledStreams = 32;  // As on CUDA, the 33rd new stream is the first again.
constexpr int kOwnStreams = 64;  // Made outside the pool, as through the driver.
constexpr int kSideStreams = 32;  // For data flow. A range of their own keeps the others distinct.
constexpr int kStreamsPerDevice = 1 + kPooledStreams + kOwnStreams + kSideStreams;
constexpr int kQueueDepth = 1020;  // With this many launches unfinished, the next one blocks.
constexpr int kLaneCount = kDeviceCount * kStreamsPerDevice;
constexpr StreamId kDefaultStream = 0;
constexpr size_t kAlignment = 64;

// State

using Lane = int;
using Tick = int32_t;
using Clock = std::array<Tick, kLaneCount>;

struct Block {
  Lane owner;  // Where it was allocated, and so where a caching allocator would reuse it.
  std::map<Lane, Tick> last_use;
  std::set<Lane> recorded;  // Lanes that record_stream has made safe.
};

struct Operation {
  const char* name;
  Lane lane;
  Tick tick;
};

// The bytes that an operation reads or writes of one storage.
struct Access {
  Operation by;
  bool is_write;
  int64_t start, stop;
};

// By storage address. The latest of like accesses is enough, since it follows the others.
using Log = std::unordered_map<void*, std::vector<Access>>;

struct State {
  std::mutex mutex;  // Guards all the rest: autograd runs a thread per device.
  Clock host_clock{};
  std::array<Clock, kLaneCount> lane_clocks{};
  std::array<int, kDeviceCount> streams_created{};
  std::array<int, kDeviceCount> own_streams_created{};
  std::array<int, kDeviceCount> side_streams_created{};
  std::atomic<int> contexts = 0;  // A bit for each device that has been given one.
  std::map<void*, Block> blocks;
  // By owner: uses of its freed blocks on other lanes, which its next allocation could overwrite.
  std::array<std::vector<std::pair<Lane, Tick>>, kLaneCount> unprotected_uses;
  int reuse_hazards = 0;
  std::map<int64_t, Log> logs;  // 0 is that of real work. Each capture has one of its own.
  std::vector<std::array<Operation, 2>> races;
  std::set<std::string, std::less<>> names;  // Those of operations, which point into it.
  std::set<int64_t> listeners;  // While there are any, every kernel goes through Python.
};

// Never destroyed, since tensors may be freed after static destructors have run.
State& state = *new State;

thread_local DeviceIndex current_device = 0;
thread_local std::array<StreamId, kDeviceCount> current_streams{};
thread_local Clock queue_clock{};  // What this thread has waited for, at a full queue.

void open_context(DeviceIndex device) {
  state.contexts |= 1 << device;
}

// CUDA's guard goes to a device and back with cudaSetDevice, which opens a context on both.
void visit(DeviceIndex device) {
  open_context(device);
  open_context(current_device);
}

DeviceIndex index_of(Device device) {
  const DeviceIndex index = device.has_index() ? device.index() : current_device;
  TORCH_CHECK(index < kDeviceCount, "invalid device ordinal: ", device, " does not exist");
  return index;
}

Stream make_stream(DeviceIndex device, StreamId id) {
  return Stream(Stream::UNSAFE, Device(kDeviceType, device), id);
}

Lane lane_of(int device, StreamId id) {
  return device * kStreamsPerDevice + id;
}

Lane lane_of(const Stream& stream) {
  return lane_of(stream.device_index(), stream.id());
}

Lane current_lane(int device) {
  return lane_of(device, current_streams[device]);
}

// Waiting for something means inheriting its whole past.
void wait_for(Clock& waiter, const Clock& awaited) {
  for (Lane lane = 0; lane < kLaneCount; ++lane) {
    waiter[lane] = std::max(waiter[lane], awaited[lane]);
  }
}

// Races

// By storage, start and stop, whether those bytes are written. Gaps between strides count.
using Spans = std::map<std::tuple<void*, int64_t, int64_t>, bool>;

Spans spans_of(c10::TensorImpl* const* tensors, int reads, int count) {
  Spans spans;
  for (int index = 0; index < count; ++index) {
    const c10::TensorImpl& tensor = *tensors[index];
    if (tensor.device_type() == kDeviceType && tensor.numel() > 0) {
      const int64_t first = tensor.storage_offset(), size = tensor.itemsize();
      int64_t last = first;
      for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
        last += (tensor.size(axis) - 1) * tensor.stride(axis);
      }
      void* address = const_cast<void*>(tensor.storage().data());
      spans[{address, first * size, (last + 1) * size}] = index >= reads;
    }
  }
  return spans;
}

void check_and_log(std::vector<Access>& log, const Access& access, const Clock& clock) {
  bool is_logged = false;
  for (Access& earlier : log) {
    const bool overlaps = access.start < earlier.stop && earlier.start < access.stop;
    const bool may_be_running = clock[earlier.by.lane] < earlier.by.tick;
    if (overlaps && (access.is_write || earlier.is_write) && may_be_running) {
      state.races.push_back({earlier.by, access.by});
    }
    if (earlier.by.lane == access.by.lane && earlier.is_write == access.is_write &&
        earlier.start == access.start && earlier.stop == access.stop) {
      earlier.by = access.by;
      is_logged = true;
    }
  }
  if (!is_logged) {
    log.push_back(access);
  }
}

// Counts one more operation on the lane, and checks it against the earlier ones of its log.
void launch(const char* name, Lane lane, int64_t log, const Spans& spans, Tick* clock_out) {
  std::lock_guard lock(state.mutex);
  Clock& clock = state.lane_clocks[lane];
  wait_for(clock, state.host_clock);  // What the host has seen finish precedes any new launch.
  ++clock[lane];
  queue_clock[lane] = std::max(queue_clock[lane], clock[lane] - kQueueDepth);
  wait_for(clock, queue_clock);
  if (clock_out != nullptr) {
    std::ranges::copy(clock, clock_out);
  }
  const Operation operation{state.names.emplace(name).first->c_str(), lane, clock[lane]};
  for (const auto& [span, is_write] : spans) {
    const auto& [address, start, stop] = span;
    check_and_log(state.logs[log][address], {operation, is_write, start, stop}, clock);
    if (log == 0 && state.blocks.contains(address)) {
      state.blocks[address].last_use[lane] = clock[lane];
    }
  }
}

// Memory

void track_block(void* address) {
  std::lock_guard lock(state.mutex);
  const Lane owner = current_lane(current_device);
  state.blocks[address].owner = owner;
  for (const auto& [user, tick] : state.unprotected_uses[owner]) {
    const Tick finished = std::max(state.lane_clocks[owner][user], state.host_clock[user]);
    if (finished < tick) {
      ++state.reuse_hazards;
    }
  }
  state.unprotected_uses[owner].clear();
}

// The memory itself is kept, so that an address names one allocation for good.
void release_block(void* address) {
  std::lock_guard lock(state.mutex);
  const Block& block = state.blocks[address];
  for (const auto& [user, tick] : block.last_use) {
    if (user != block.owner && !block.recorded.contains(user)) {
      state.unprotected_uses[block.owner].emplace_back(user, tick);
    }
  }
  state.blocks.erase(address);
}

void record_block(void* address, Lane lane) {
  std::lock_guard lock(state.mutex);
  if (state.blocks.contains(address)) {
    state.blocks[address].recorded.insert(lane);
  }
}

struct SimAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    // Rounds up past zero too: an empty tensor needs an address of its own.
    void* address = std::aligned_alloc(kAlignment, (bytes / kAlignment + 1) * kAlignment);
    // A capture runs kernels on inputs that nothing has filled yet, and indices must be in range.
    std::memset(address, 0, bytes);
    track_block(address);
    open_context(current_device);
    return {address, address, release_block, Device(kDeviceType, current_device)};
  }

  void copy_data(void* destination, const void* source, size_t bytes) const override {
    std::memcpy(destination, source, bytes);
  }
};

SimAllocator allocator;

// Devices, streams and events. An event is a snapshot of a stream's clock.

struct SimGuard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDeviceType; }
  DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  Device getDevice() const override { return Device(kDeviceType, current_device); }

  void setDevice(Device device) const override {
    if (index_of(device) != current_device) {
      current_device = index_of(device);
      open_context(current_device);
    }
  }

  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) {
      current_device = device.index();
    }
  }

  Device exchangeDevice(Device device) const override {
    const Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  Stream getStream(Device device) const override {
    const DeviceIndex index = index_of(device);
    return make_stream(index, current_streams[index]);
  }

  Stream getDefaultStream(Device device) const override {
    return make_stream(index_of(device), kDefaultStream);
  }

  Stream getNewStream(Device device, int /*priority*/) const override {
    std::lock_guard lock(state.mutex);
    const DeviceIndex index = index_of(device);
    const int slot = state.streams_created[index]++ % kPooledStreams;
    return make_stream(index, 1 + slot);
  }

  Stream getStreamFromGlobalPool(Device device, bool /*high_priority*/) const override {
    return getNewStream(device, /*priority=*/0);
  }

  Stream exchangeStream(Stream stream) const override {
    const Stream previous = getStream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return previous;
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    visit(stream.device_index());
    std::lock_guard lock(state.mutex);
    if (*event == nullptr) {
      *event = new Clock;
    }
    *static_cast<Clock*>(*event) = state.lane_clocks[lane_of(stream)];
  }

  void block(void* event, const Stream& stream) const override {
    visit(stream.device_index());
    std::lock_guard lock(state.mutex);
    if (event != nullptr) {
      wait_for(state.lane_clocks[lane_of(stream)], *static_cast<Clock*>(event));
    }
  }

  void destroyEvent(void* event, DeviceIndex device) const noexcept override {
    if (event != nullptr) {
      visit(device);
    }
    delete static_cast<Clock*>(event);
  }

  bool queryEvent(void*) const override { return true; }
  // A stream is as slow as can be: it is busy until the host has waited for its work.
  bool queryStream(const Stream& stream) const override {
    std::lock_guard lock(state.mutex);
    const int lane = lane_of(stream);
    return state.host_clock[lane] >= state.lane_clocks[lane][lane];
  }

  void synchronizeEvent(void* event) const override {
    std::lock_guard lock(state.mutex);
    if (event != nullptr) {
      wait_for(state.host_clock, *static_cast<Clock*>(event));
    }
  }

  void synchronizeStream(const Stream& stream) const override {
    std::lock_guard lock(state.mutex);
    wait_for(state.host_clock, state.lane_clocks[lane_of(stream)]);
  }

  void synchronizeDevice(DeviceIndex device) const override {
    std::lock_guard lock(state.mutex);
    const DeviceIndex index = device < 0 ? current_device : device;
    visit(index);
    for (StreamId id = 0; id < kStreamsPerDevice; ++id) {
      wait_for(state.host_clock, state.lane_clocks[lane_of(index, id)]);
    }
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    record_block(data.get(), lane_of(stream));
  }
};

struct SimHooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  DeviceIndex deviceCount() const override { return kDeviceCount; }
  DeviceIndex getCurrentDevice() const override { return current_device; }
  // Autograd joins the caller's streams only on devices that have a context.
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};

// Operators that create or alias storage, which a CPU kernel cannot do on our behalf.

class DeviceScope {
 public:
  explicit DeviceScope(std::optional<Device> device) {
    if (device) {
      current_device = index_of(*device);
    }
  }

  ~DeviceScope() { current_device = previous_; }

 private:
  const DeviceIndex previous_ = current_device;
};

at::Tensor empty(
    IntArrayRef sizes,
    std::optional<c10::ScalarType> dtype,
    std::optional<c10::Layout>,
    std::optional<Device> device,
    std::optional<bool> /*pin_memory*/,
    std::optional<c10::MemoryFormat> format) {
  const DeviceScope scope(device);
  return at::detail::empty_generic(
      sizes, &allocator, kDispatchKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(
    IntArrayRef sizes,
    IntArrayRef strides,
    std::optional<c10::ScalarType> dtype,
    std::optional<c10::Layout>,
    std::optional<Device> device,
    std::optional<bool> /*pin_memory*/) {
  const DeviceScope scope(device);
  return at::detail::empty_strided_generic(
      sizes, strides, &allocator, kDispatchKeys, c10::dtype_or_default(dtype));
}

const at::Tensor& resize(
    const at::Tensor& tensor, IntArrayRef sizes, std::optional<c10::MemoryFormat> format) {
  if (tensor.sizes() == sizes && !format) {
    return tensor;
  }
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) {
    tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  }
  const c10::Storage& storage = tensor.storage();
  const size_t bytes_needed = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  if (tensor.numel() > 0 && bytes_needed > storage.nbytes()) {
    const DeviceScope scope(tensor.device());
    c10::DataPtr grown = allocator.allocate(bytes_needed);
    std::memcpy(grown.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(grown));
    storage.set_nbytes(bytes_needed);
  }
  return tensor;
}

at::Tensor& set_storage(
    at::Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

at::Tensor& set_whole_storage(at::Tensor& tensor, c10::Storage storage) {
  const int64_t count = storage.nbytes() / tensor.itemsize();
  return set_storage(tensor, std::move(storage), 0, {count}, {1});
}

// A CPU tensor over the same bytes. It neither owns them nor can be resized.
at::Tensor host_alias(const at::Tensor& tensor) {
  c10::Storage storage(
      c10::Storage::use_byte_size_t{},
      tensor.storage().nbytes(),
      c10::DataPtr(tensor.storage().mutable_data(), Device(c10::kCPU)),
      /*allocator=*/nullptr,
      /*resizable=*/false);
  at::Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(
      tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return alias;
}

// A CPU kernel's result as a tensor of a device, with the same strides if those are dense.
at::Tensor on_device(const at::Tensor& result, Device device) {
  at::Tensor tensor = at::_ops::empty_like::call(
      result, std::nullopt, std::nullopt, device, std::nullopt, std::nullopt);
  host_alias(tensor).copy_(result);
  return tensor;
}

// Kernels

// Returns the value with each tensor in it replaced.
template <typename Function>
c10::IValue mapped(const c10::IValue& value, const Function& function) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? c10::IValue(function(value.toTensor())) : value;
  }
  if (!value.isList()) {
    return value;
  }
  c10::impl::GenericList list = value.toList().copy();
  for (size_t index = 0; index < list.size(); ++index) {
    list.set(index, mapped(list.get(index), function));
  }
  return list;
}

bool has_listeners() {
  std::lock_guard lock(state.mutex);
  return !state.listeners.empty();
}

// Runs the CPU's kernel on aliases of the arguments, and logs the launch. Whatever needs more than
// that, such as a capture, a draw, a wait or an error, goes on to kernels.py.
void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const size_t first = stack->size() - schema.arguments().size();
  bool is_ordinary = !has_listeners() && !op.hasTag(at::Tag::nondeterministic_seeded) &&
      !op.hasTag(at::Tag::data_dependent_output) && !op.hasTag(at::Tag::dynamic_output_shape);
  std::optional<Device> device;
  std::vector<at::Tensor> reads, writes;
  std::map<c10::TensorImpl*, at::Tensor> aliases, originals;
  torch::jit::Stack on_cpu;
  for (size_t index = 0; is_ordinary && index < schema.arguments().size(); ++index) {
    const c10::AliasInfo* alias_info = schema.arguments()[index].alias_info();
    const bool is_written = alias_info != nullptr && alias_info->isWrite();
    is_ordinary = !(*stack)[first + index].isDevice();
    on_cpu.push_back(mapped((*stack)[first + index], [&](const at::Tensor& tensor) {
      if (!tensor.is_privateuseone()) {
        is_ordinary &= tensor.dim() == 0;
        return tensor;
      }
      is_ordinary &= tensor.device() == device.value_or(tensor.device()) && tensor.numel() > 0;
      device = tensor.device();
      (is_written ? writes : reads).push_back(tensor);
      at::Tensor& alias = aliases[tensor.unsafeGetTensorImpl()];
      alias = alias.defined() ? alias : host_alias(tensor);
      if (is_written) {
        originals[alias.unsafeGetTensorImpl()] = tensor;
      }
      return alias;
    }));
  }
  if (!is_ordinary || !device) {
    return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::PrivateUse2), stack);
  }

  op.callBoxed(on_cpu);
  const std::string name = schema.name().substr(schema.name().rfind(':') + 1);
  for (const at::Tensor& tensor : writes) {
    if (name.starts_with("_foreach") && !tensor.is_inference()) {  // They count on the aliases.
      tensor.unsafeGetTensorImpl()->bump_version();
    }
  }
  stack->resize(first);
  for (const c10::IValue& result : on_cpu) {
    stack->push_back(mapped(result, [&](const at::Tensor& tensor) {
      const auto original = originals.find(tensor.unsafeGetTensorImpl());
      return original != originals.end() ? original->second
                                         : writes.emplace_back(on_device(tensor, *device));
    }));
  }
  std::vector<c10::TensorImpl*> tensors;
  for (const auto* group : {&reads, &writes}) {
    for (const at::Tensor& tensor : *group) {
      tensors.push_back(tensor.unsafeGetTensorImpl());
    }
  }
  const Spans spans = spans_of(tensors.data(), reads.size(), tensors.size());
  const std::string overload = schema.overload_name().empty() ? "default" : schema.overload_name();
  launch((name + "." + overload).c_str(), current_lane(device->index()), 0, spans, nullptr);
}

}  // namespace

// Registration, which happens as the library is loaded.

C10_REGISTER_GUARD_IMPL(PrivateUse1, SimGuard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage", set_whole_storage);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_kernel>());
}

TORCH_LIBRARY(simulator, library) {
  c10::SetAllocator(kDeviceType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new SimHooks);
  library.def("host_alias(Tensor tensor) -> Tensor");
  library.impl("host_alias", torch::dispatch(c10::DispatchKey::PrivateUse1, host_alias));
  library.def("on_device(Tensor result, Device device) -> Tensor");
  library.impl("on_device", torch::dispatch(c10::DispatchKey::CPU, on_device));
}

// The interface for ctypes, which needs no Python headers. library.py repeats the signatures.

extern "C" {

int sim_device_count() {
  return kDeviceCount;
}

int sim_streams_per_device() {
  return kStreamsPerDevice;
}

int sim_current_device() {
  return current_device;
}

Lane sim_current_lane(int device) {
  return current_lane(device);
}

int sim_new_own_stream(int device) {
  std::lock_guard lock(state.mutex);
  return 1 + kPooledStreams + state.own_streams_created[device]++ % kOwnStreams;
}

int sim_new_side_stream(int device) {
  std::lock_guard lock(state.mutex);
  return 1 + kPooledStreams + kOwnStreams + state.side_streams_created[device]++ % kSideStreams;
}

int sim_take_contexts() {
  return state.contexts.exchange(0);
}

// The tensors that the operation reads come before those that it writes.
void sim_launch(
    const char* name, Lane lane, int64_t log, c10::TensorImpl* const* tensors, int reads, int count,
    Tick* clock_out) {
  launch(name, lane, log, spans_of(tensors, reads, count), clock_out);
}

// Returns the name of one side of a race and writes out its lane, or returns null past the last.
const char* sim_race(int index, int side, Lane* lane_out) {
  std::lock_guard lock(state.mutex);
  if (index >= std::ssize(state.races)) {
    return nullptr;
  }
  *lane_out = state.races[index][side].lane;
  return state.races[index][side].name;
}

void sim_listen(int64_t listener, bool is_listening) {
  std::lock_guard lock(state.mutex);
  if (is_listening) {
    state.listeners.insert(listener);
  } else {
    state.listeners.erase(listener);
  }
}

void sim_lane_wait(Lane waiter, Lane awaited) {
  std::lock_guard lock(state.mutex);
  wait_for(state.lane_clocks[waiter], state.lane_clocks[awaited]);
}

void sim_host_wait(Lane awaited) {
  std::lock_guard lock(state.mutex);
  wait_for(state.host_clock, state.lane_clocks[awaited]);
}

void sim_record_stream(c10::TensorImpl* const* tensors, int count, Lane lane) {
  for (int index = 0; index < count; ++index) {
    record_block(const_cast<void*>(tensors[index]->storage().data()), lane);
  }
}

int sim_reuse_hazards() {
  std::lock_guard lock(state.mutex);
  return state.reuse_hazards;
}

void sim_clear_findings() {
  std::lock_guard lock(state.mutex);
  state.logs.clear();
  state.races.clear();
  state.reuse_hazards = 0;
}

}  // extern "C"
