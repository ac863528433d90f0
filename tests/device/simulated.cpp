// A torch device, "sim", whose memory is the host's and whose kernels are the CPU's.
//
// It is as strict as a GPU, and as slow as one can be: queued work counts as finished only once
// somebody has waited for it. So an asynchronous download arrives at that wait, and work that
// streams and events have not put in order raises an error.

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <set>

using at::Tensor;

// simulated.py reads and sets these.
extern "C" {
struct {
  int64_t uploads, downloads, unpinned_copies, waits, pinned_allocations, bytes, peak_bytes;
  int64_t refuse_float64;
} state;
}

namespace {

constexpr auto SIM = c10::DeviceType::PrivateUse1;
const c10::Device DEVICE(SIM, 0);

// Streams. A clock says how much of each stream's work comes before some point.

using Clock = std::map<c10::StreamId, int64_t>;
struct Moment { c10::StreamId stream = 0; int64_t tick = 0; };
struct Block { void* data; size_t size; Moment written, read; };
struct Transfer { Moment at; Tensor host, values; bool download; };

std::recursive_mutex mutex;
#define LOCKED std::lock_guard<std::recursive_mutex> locked(mutex)
auto& clocks = *new std::map<c10::StreamId, Clock>;  // never freed: threads outlive main()
auto& finished = *new Clock;
auto& in_flight = *new std::vector<Transfer>;
auto& pinned = *new std::map<const char*, size_t>;
auto& threads = *new std::set<unsigned long>;
c10::StreamId last_stream = 0;
thread_local c10::StreamId current = 0;

void merge(Clock& into, const Clock& from) {
  for (auto [stream, tick] : from) into[stream] = std::max(into[stream], tick);
}

bool same_bytes(const Tensor& one, const Tensor& other) {
  return !memcmp(one.contiguous().data_ptr(), other.contiguous().data_ptr(), one.nbytes());
}

void wait_for(const Clock& clock) {
  std::vector<Transfer> arrived, left;  // freed outside the lock, as that may need the GIL
  LOCKED;
  state.waits++;
  merge(finished, clock);
  for (auto& each : in_flight)
    (each.at.tick <= finished[each.at.stream] ? arrived : left).push_back(each);
  in_flight.swap(left);
  for (auto& each : arrived) {
    if (each.download) each.host.copy_(each.values);
    TORCH_CHECK(each.download || same_bytes(each.host, each.values),
                "sim: host memory was changed while an upload was reading it");
  }
}

void wait_for_stream(c10::StreamId stream) {
  Clock clock;
  { LOCKED; clock = clocks[stream]; }
  wait_for(clock);
}

Moment touch(const Tensor& tensor, bool write) {
  LOCKED;
  threads.insert(gettid());
  Clock& clock = clocks[current];
  Moment now{current, ++clock[current]};
  if (auto* block = static_cast<Block*>(tensor.storage().data_ptr().get_context())) {
    for (Moment past : {block->written, write ? block->read : Moment{}})
      TORCH_CHECK(past.tick <= std::max(clock[past.stream], finished[past.stream]),
                  "sim: stream ", current, " uses memory that stream ", past.stream, " is using");
    (write ? block->written : block->read) = now;
  }
  return now;
}

struct Guard final : c10::impl::NoOpDeviceGuardImpl<SIM> {
  static c10::Stream stream(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, DEVICE, id); }
  c10::Device exchangeDevice(c10::Device) const override { return DEVICE; }
  c10::Device getDevice() const override { return DEVICE; }
  c10::Stream getStream(c10::Device) const noexcept override { return stream(current); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }
  c10::Stream getNewStream(c10::Device, int) const override { LOCKED; return stream(++last_stream); }
  c10::Stream exchangeStream(c10::Stream next) const noexcept override {
    return stream(std::exchange(current, next.id()));
  }
  void record(void** event, const c10::Stream& on, c10::DeviceIndex, c10::EventFlag) const override {
    LOCKED;
    delete static_cast<Clock*>(*event);
    *event = new Clock(clocks[on.id()]);
  }
  void block(void* event, const c10::Stream& on) const override {
    LOCKED;
    merge(clocks[on.id()], *static_cast<Clock*>(event));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Clock*>(event);
  }
  void synchronizeEvent(void* event) const override { wait_for(*static_cast<Clock*>(event)); }
  void synchronizeStream(const c10::Stream& on) const override { wait_for_stream(on.id()); }
  void synchronizeDevice(c10::DeviceIndex) const override {
    Clock all;
    { LOCKED; for (auto& each : clocks) merge(all, each.second); }
    wait_for(all);
  }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

// Memory

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    LOCKED;
    state.peak_bytes = std::max(state.peak_bytes, state.bytes += size);
    auto* block = new Block{c10::alloc_cpu(size), size};
    if (size) memset(block->data, 0xff, size);  // NaN, for whoever reads it unwritten
    return {block->data, block, release, DEVICE};
  }
  static void release(void* context) {
    LOCKED;
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    state.bytes -= block->size;
    c10::free_cpu(block->data);
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} device_allocator;
REGISTER_ALLOCATOR(SIM, &device_allocator);

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    LOCKED;
    state.pinned_allocations++;
    void* data = c10::alloc_cpu(size + 1);
    pinned[static_cast<char*>(data)] = size + 1;
    return {data, data, release, at::kCPU};
  }
  static void release(void* data) { LOCKED; pinned.erase(static_cast<char*>(data)); c10::free_cpu(data); }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} pinned_allocator;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    LOCKED;
    auto found = pinned.upper_bound(static_cast<const char*>(data));
    return found != pinned.begin() && (--found, data < found->first + found->second);
  }
};
Hooks* const hooks = new Hooks;
const bool registered = (at::RegisterPrivateUse1HooksInterface(hooks), true);

// Kernels

using Dtype = std::optional<at::ScalarType>;
const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

at::ScalarType allowed(Dtype dtype) {
  TORCH_CHECK_TYPE(!state.refuse_float64 || dtype != at::kDouble, "sim: float64 is not supported");
  return c10::dtype_or_default(dtype);
}

Tensor empty(at::IntArrayRef size, Dtype dtype, std::optional<at::Layout>, std::optional<at::Device>,
             std::optional<bool>, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &device_allocator, KEYS, allowed(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Dtype dtype,
                     std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &device_allocator, KEYS, allowed(dtype));
}

Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.dtype());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

const Tensor& resize(const Tensor& self, at::IntArrayRef size, std::optional<at::MemoryFormat>) {
  if (self.sizes() == size) return self;
  auto* impl = self.unsafeGetTensorImpl();
  impl->set_sizes_contiguous(size);
  size_t needed = (self.storage_offset() + self.numel()) * self.itemsize();
  if (auto& storage = impl->storage(); needed > storage.nbytes()) {
    auto grown = device_allocator.allocate(needed);
    if (storage.nbytes()) memcpy(grown.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(grown));
    storage.set_nbytes(needed);
  }
  return self;
}

Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!to.numel()) return to;
  if (!from.is_cpu() && !to.is_cpu()) {
    touch(from, false), touch(to, true);
    on_host(to).copy_(on_host(from));
    return to;
  }
  bool download = to.is_cpu();
  const Tensor& host = download ? to : from;
  TORCH_CHECK_TYPE(!state.refuse_float64 || host.scalar_type() != at::kDouble,
                   "sim: float64 is not supported");
  bool is_pinned = hooks->isPinnedPtr(host.data_ptr());
  // It keeps the memory alive, but not the Python object, whose end would need the GIL.
  Tensor memory = host.tensor_data();
  Moment now = download ? touch(from, false) : touch(to, true);
  {
    LOCKED;
    (download ? state.downloads : state.uploads)++;
    state.unpinned_copies += !is_pinned;
    if (non_blocking && is_pinned) {
      Tensor values = on_host(from).tensor_data().clone();
      // An upload sees what earlier downloads of its own stream will have written.
      for (auto& each : in_flight)
        if (!download && each.download && each.at.stream == current &&
            each.host.data_ptr() == host.data_ptr() && each.host.sizes() == host.sizes())
          values.copy_(each.values);
      in_flight.push_back({now, memory, values, download});
      if (!download) on_host(to).copy_(values);
      return to;
    }
  }
  wait_for_stream(current);
  on_host(to).copy_(on_host(from));
  return to;
}

at::Scalar item(const Tensor& self) {
  touch(self, false);
  { LOCKED; state.downloads++; }
  wait_for_stream(current);
  return on_host(self).item();
}

// Every other operator: the CPU's kernel, on the same memory.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  std::vector<std::pair<Tensor, Tensor>> written;  // on the device, and as the kernel sees it
  size_t first = stack->size() - schema.arguments().size();
  for (size_t index = 0; index < schema.arguments().size(); index++) {
    auto* alias = schema.arguments()[index].alias_info();
    bool write = alias && alias->isWrite();
    auto convert = [&](const Tensor& tensor) {
      if (!tensor.defined()) return tensor;
      if (tensor.is_cpu()) {
        TORCH_CHECK((tensor.dim() == 0 && !write) || schema.name().find("index") != std::string::npos,
                    "Expected all tensors to be on the same device, but ", schema.name(),
                    " found sim:0 and cpu");
        return tensor;
      }
      touch(tensor, write);
      Tensor seen = tensor.numel() ? on_host(tensor) : at::empty(tensor.sizes(), tensor.dtype());
      if (write) written.emplace_back(tensor, seen);
      return seen;
    };
    auto& value = (*stack)[first + index];
    if (value.isTensor()) {
      value = convert(value.toTensor());
    } else if (value.isDevice()) {
      value = c10::Device(at::kCPU);
    } else if (value.isList()) {
      auto list = value.toList().copy();
      for (size_t at = 0; at < list.size(); at++)
        if (list.get(at).isTensor()) list.set(at, convert(list.get(at).toTensor()));
      value = list;
    }
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  for (auto& [tensor, seen] : written)
    if (!tensor.numel()) on_host(resize(tensor, seen.sizes(), {})).copy_(seen);
  auto result = [&](const Tensor& made) {
    if (!made.defined()) return made;
    for (auto& [tensor, seen] : written)
      if (made.is_same(seen)) return tensor;
    Tensor tensor = empty_strided(made.sizes(), made.strides(), made.scalar_type(), {}, {}, {});
    touch(tensor, true);
    on_host(tensor).copy_(made);
    return tensor;
  };
  for (size_t index = first; index < stack->size(); index++) {
    auto& value = (*stack)[index];
    if (value.isTensor()) {
      value = result(value.toTensor());
    } else if (value.isTensorList()) {
      auto list = value.toTensorVector();
      for (auto& tensor : list) tensor = result(tensor);
      value = list;
    }
  }
  // A GPU has to finish before it can tell these results, or their sizes.
  if (op.hasTag(at::Tag::data_dependent_output) || schema.name() == "aten::nonzero" ||
      schema.name() == "aten::masked_select")
    wait_for_stream(current);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("_copy_from", copy);
  m.impl("_local_scalar_dense", item);
  // As on CUDA, so that model.to() keeps the parameters that an optimizer knows.
  m.impl("_has_compatible_shallow_copy_type", [](const Tensor&, const Tensor&) { return true; });
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("set_.source_Storage", at::native::set_);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("set_.source_Storage_storage_offset",
         [](Tensor& self, at::Storage storage, int64_t offset, at::IntArrayRef size,
            at::IntArrayRef stride) -> Tensor& {
           self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
           if (stride.size() == size.size())
             self.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, offset);
           else
             self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
           return self;
         });
  for (auto* name : {"convolution", "convolution_backward", "mse_loss", "smooth_l1_loss"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

}  // namespace

// Whether the thread has used the device since it was last asked about.
extern "C" int was_used_by(unsigned long thread) {
  LOCKED;
  return threads.erase(thread);
}
