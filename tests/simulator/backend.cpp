// Four pretend accelerators in host memory, registered as torch's PrivateUse1 backend.
//
// Kernels run at once, so a stream holds no work. It holds a vector clock instead: for every
// stream, how many of its operations are certain to be over before this one's next starts.
// A "lane" is a stream's index in such a clock, unique across devices.

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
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
using Tick = int64_t;
using Clock = std::array<Tick, kLaneCount>;

struct Block {
  Lane owner;  // Where it was allocated, and so where a caching allocator would reuse it.
  std::map<Lane, Tick> last_use;
  std::set<Lane> recorded;  // Lanes that record_stream has made safe.
};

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

TORCH_LIBRARY(simulator, library) {
  c10::SetAllocator(kDeviceType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new SimHooks);
  library.def("host_alias(Tensor tensor) -> Tensor");
  library.impl("host_alias", torch::dispatch(c10::DispatchKey::PrivateUse1, host_alias));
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

// Counts one more operation on the lane, and writes out that operation's clock.
void sim_launch(Lane lane, Tick* clock_out) {
  std::lock_guard lock(state.mutex);
  Clock& clock = state.lane_clocks[lane];
  wait_for(clock, state.host_clock);  // What the host has seen finish precedes any new launch.
  ++clock[lane];
  queue_clock[lane] = std::max(queue_clock[lane], clock[lane] - kQueueDepth);
  wait_for(clock, queue_clock);
  std::ranges::copy(clock, clock_out);
}

void sim_lane_wait(Lane waiter, Lane awaited) {
  std::lock_guard lock(state.mutex);
  wait_for(state.lane_clocks[waiter], state.lane_clocks[awaited]);
}

void sim_host_wait(Lane awaited) {
  std::lock_guard lock(state.mutex);
  wait_for(state.host_clock, state.lane_clocks[awaited]);
}

void sim_note_use(void* address, Lane lane, Tick tick) {
  std::lock_guard lock(state.mutex);
  if (state.blocks.contains(address)) {
    state.blocks[address].last_use[lane] = tick;
  }
}

void sim_record_stream(void* address, Lane lane) {
  record_block(address, lane);
}

int sim_reuse_hazards() {
  std::lock_guard lock(state.mutex);
  return state.reuse_hazards;
}

void sim_clear_reuse_hazards() {
  std::lock_guard lock(state.mutex);
  state.reuse_hazards = 0;
}

}  // extern "C"
