// Owners of CUDA objects. Copies share the object, and the last one frees it in its own context.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/any_invocable.h"
#include "gpu/device.h"
#include "kvtier/units.h"

namespace kvtier::gpu {

using Owner = std::shared_ptr<void>;

Owner FreedBy(const Device& device, absl::AnyInvocable<void()> free);

inline Address AddressOf(const void* pointer) { return reinterpret_cast<Address>(pointer); }
inline std::byte* PointerTo(Address address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

struct Memory {
  static absl::StatusOr<Memory> Allocate(const Device& device, Bytes size);
  // Page-locked host memory that every device can reach at the same address.
  static absl::StatusOr<Memory> AllocatePinned(const Device& device, Bytes size);
  // Maps the whole of another process's allocation.
  static absl::StatusOr<Memory> OpenIpc(const Device& device, std::string_view handle);

  Address address = 0;
  Bytes size;
  Owner owner;
};

// `base` must be the start of an allocation.
absl::StatusOr<std::string> IpcHandleOf(const Device& device, Address base);

// Does not wait for the default stream, nor it for this.
struct Stream {
  static absl::StatusOr<Stream> Create(const Device& device);

  cuda::Stream handle = nullptr;
  Owner owner;
};

class Event {
 public:
  // Waiting for it sleeps rather than spins.
  static absl::StatusOr<Event> Create(const Device& device);
  static absl::StatusOr<Event> CreateShared(const Device& device);
  static absl::StatusOr<Event> OpenIpc(const Device& device, std::string_view handle);

  absl::Status Record(cuda::Stream stream) const;
  // Later work on `stream` waits for the latest Record so far.
  absl::Status HoldBack(cuda::Stream stream) const;
  absl::StatusOr<bool> IsDone() const;
  absl::Status Wait() const;

  // Only from CreateShared.
  const std::string& ipc_handle() const { return ipc_handle_; }

 private:
  Event(const Device& device, cuda::Event handle);

  const Device* device_;
  cuda::Event handle_;
  Owner owner_;
  std::string ipc_handle_;
};

}  // namespace kvtier::gpu
