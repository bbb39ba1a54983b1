#pragma once

#include <string>
#include <vector>

#include "gpu/handles.h"
#include "kvtier/client.h"

namespace kvtier {

const gpu::Device& Gpu(size_t ordinal = 0);

std::vector<std::byte> Download(const gpu::Memory& memory, const gpu::Device& device = Gpu(),
                                gpu::cuda::Stream stream = nullptr);
void Upload(const gpu::Memory& memory, const std::vector<std::byte>& bytes,
            const gpu::Device& device = Gpu());
std::vector<std::byte> Payload(std::string_view name, Bytes size);

// Queues enough copies that later work on the stream starts many milliseconds from now. Keep the
// result until then.
gpu::Memory KeepBusy(const gpu::Stream& stream);

// A client with a paged cache in device memory: four planes, and block p for position p.
class DeviceWorker {
 public:
  static constexpr uint32_t kPlanes = 4;

  DeviceWorker(const std::string& runtime_dir, Bytes page, uint32_t blocks,
               const gpu::Device& gpu = Gpu());
  ~DeviceWorker();

  // The whole cache's bytes follow from `name`.
  PublishResult Publish(uint32_t name, const TransferOptions& options = {});
  // Fails the test unless the bytes up to the valid length are right.
  LoadResult Restore(uint32_t name, const TransferOptions& options = {});

  std::vector<std::byte> Content(uint32_t name) const {
    return Payload(std::to_string(name), memory.size);
  }
  KeyChain Keys(uint32_t name) const;
  std::vector<Placement> Place(uint32_t length) const;

  const gpu::Device& device;
  const Layout layout;
  const gpu::Memory memory;
  Client client;
  const Namespace space;
  const Region region;
  Hit last_hit;
};

}  // namespace kvtier
