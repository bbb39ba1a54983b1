// Owners of CUDA objects. Copies share the object, and the last one frees it in its own context.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/functional/any_invocable.h"
#include "gpu/device.h"
#include "kvtier/units.h"

namespace kvtier::gpu {

using Owner = std::shared_ptr<void>;

// Returns an owner whose last copy calls `free` with the device's context current.
Owner FreedBy(const Device& device, absl::AnyInvocable<void()> free);

inline Address AddressOf(const void* pointer) { return reinterpret_cast<Address>(pointer); }
inline std::byte* PointerTo(Address address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

struct Memory {
  static absl::StatusOr<Memory> Allocate(const Device& device, Bytes size);
  // Page-locked host memory that every device can reach at the same address.
  static absl::StatusOr<Memory> AllocatePinned(const Device& device, Bytes size);
  // Page-locks host memory that is already mapped. Give GPUs the result's `address`: it can differ
  // from the host address, as under WSL2, and using the host address then breaks the context.
  static absl::StatusOr<Memory> Pin(const Device& device, std::span<std::byte> bytes);
  // Maps the whole of another process's allocation.
  static absl::StatusOr<Memory> OpenIpc(const Device& device, std::string_view handle);

  Address address = 0;
  Bytes size;
  Owner owner;
};

// `base` must be the start of an allocation.
absl::StatusOr<std::string> IpcHandleOf(const Device& device, Address base);

// A non-blocking stream: it does not synchronise with CUDA's default stream.
struct Stream {
  static absl::StatusOr<Stream> Create(const Device& device);

  cuda::Stream handle = nullptr;
  Owner owner;
};

// A CUDA event for use within this process. Between processes use a Flag, because CUDA's
// interprocess events work only if both run as the same user and see the same /dev/shm.
class Event {
 public:
  // An event that completes after the work so far on `stream`.
  static absl::StatusOr<Event> After(const Device& device, cuda::Stream stream);

  absl::StatusOr<bool> IsDone() const;
  // Sleeps rather than spins.
  absl::Status Wait() const;

 private:
  Event(const Device& device, cuda::Event handle);

  const Device* device_;
  cuda::Event handle_;
  Owner owner_;
};

}  // namespace kvtier::gpu
