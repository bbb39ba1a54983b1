#include "gpu/handles.h"

#include "base/errors.h"

namespace kvtier::gpu {

Owner FreedBy(const Device& device, absl::AnyInvocable<void()> free) {
  return {nullptr, [&device, free = std::move(free)](void*) mutable {
            const Device::Scope scope(device);
            free();
          }};
}

absl::StatusOr<Memory> Memory::Allocate(const Device& device, Bytes size) {
  KVTIER_USE_DEVICE(device);
  Address address = 0;
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(MemAlloc, &address, size.count()));
  return Memory{address, size, FreedBy(device, [address] { cuda::api().MemFree(address); })};
}

absl::StatusOr<Memory> Memory::AllocatePinned(const Device& device, Bytes size) {
  KVTIER_USE_DEVICE(device);
  void* pointer = nullptr;
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(MemHostAlloc, &pointer, size.count(),
                                     cuda::kHostPortable | cuda::kHostDeviceMap));
  return Memory{AddressOf(pointer), size,
                FreedBy(device, [pointer] { cuda::api().MemFreeHost(pointer); })};
}

absl::StatusOr<Memory> Memory::Pin(const Device& device, std::span<std::byte> bytes) {
  KVTIER_USE_DEVICE(device);
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(MemHostRegister, bytes.data(), bytes.size(),
                                     cuda::kHostPortable | cuda::kHostDeviceMap));
  Memory pinned{.size = Bytes(bytes.size()),
                .owner = FreedBy(device, [bytes] { cuda::api().MemHostUnregister(bytes.data()); })};
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(MemHostGetDevicePointer, &pinned.address, bytes.data(), 0));
  return pinned;
}

absl::StatusOr<Memory> Memory::OpenIpc(const Device& device, std::string_view handle) {
  cuda::IpcHandle parsed{};
  if (handle.size() != parsed.size())
    return Invalid("the handle has {} bytes; one from CUDA has {}", handle.size(), parsed.size());
  handle.copy(parsed.data(), parsed.size());
  KVTIER_USE_DEVICE(device);
  Address address = 0;
  KVTIER_RETURN_IF_ERROR(
      KVTIER_CUDA(IpcOpenMemHandle, &address, parsed, cuda::kIpcLazyEnablePeerAccess));
  Owner owner = FreedBy(device, [address] { cuda::api().IpcCloseMemHandle(address); });
  Address base = 0;
  size_t size = 0;
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(MemGetAddressRange, &base, &size, address));
  return Memory{address, Bytes(base + size - address), std::move(owner)};
}

absl::StatusOr<std::string> IpcHandleOf(const Device& device, Address base) {
  KVTIER_USE_DEVICE(device);
  cuda::IpcHandle handle{};
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(IpcGetMemHandle, &handle, base));
  return std::string(handle.data(), handle.size());
}

absl::StatusOr<Stream> Stream::Create(const Device& device) {
  KVTIER_USE_DEVICE(device);
  cuda::Stream handle = nullptr;
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(StreamCreate, &handle, cuda::kStreamNonBlocking));
  return Stream{handle, FreedBy(device, [handle] { cuda::api().StreamDestroy(handle); })};
}

Event::Event(const Device& device, cuda::Event handle)
    : device_(&device),
      handle_(handle),
      owner_(FreedBy(device, [handle] { cuda::api().EventDestroy(handle); })) {}

absl::StatusOr<Event> Event::After(const Device& device, cuda::Stream stream) {
  KVTIER_USE_DEVICE(device);
  cuda::Event handle = nullptr;
  KVTIER_RETURN_IF_ERROR(
      KVTIER_CUDA(EventCreate, &handle, cuda::kEventBlockingSync | cuda::kEventDisableTiming));
  Event event(device, handle);
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(EventRecord, handle, stream));
  return event;
}

absl::StatusOr<bool> Event::IsDone() const {
  KVTIER_USE_DEVICE(*device_);
  const cuda::Result result = cuda::api().EventQuery(handle_);
  if (result == cuda::kNotReady) return false;
  KVTIER_RETURN_IF_ERROR(cuda::Check(result, "cuEventQuery"));
  return true;
}

absl::Status Event::Wait() const {
  KVTIER_USE_DEVICE(*device_);
  return KVTIER_CUDA(EventSynchronize, handle_);
}

}  // namespace kvtier::gpu
