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

Owner FreedBy(const Device& device, absl::AnyInvocable<void()> free);

inline Address AddressOf(const void* pointer) { return reinterpret_cast<Address>(pointer); }
inline std::byte* PointerTo(Address address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

struct Memory {
  static absl::StatusOr<Memory> Allocate(const Device& device, Bytes size);
  // Page-locked host memory that every device can reach at the same address.
  static absl::StatusOr<Memory> AllocatePinned(const Device& device, Bytes size);
  // Page-locks memory that is already mapped. `address` is then the one to give to a GPU: where
  // it differs from the host's, as under WSL2, the host's would break the context.
  static absl::StatusOr<Memory> Pin(const Device& device, std::span<std::byte> bytes);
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

// Never shared with another process: CUDA's interprocess events need one user and one /dev/shm.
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
