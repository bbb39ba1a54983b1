#include "tests/gpu/device_worker.h"

#include <cstring>

#include "bench/harness/device_bytes.h"
#include "bench/harness/payload.h"
#include "tests/support/checks.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

Layout LayerMajor(Bytes page, uint32_t blocks) {
  Layout layout{blocks};
  for (uint32_t plane = 0; plane < DeviceWorker::kPlanes; ++plane)
    layout.planes.push_back({0, page * blocks * plane, page, page});
  return layout;
}

}  // namespace

const gpu::Device& Gpu(size_t ordinal) { return *gpu::Device::All().value().at(ordinal); }

std::vector<std::byte> Download(const gpu::Memory& memory, const gpu::Device& device,
                                gpu::cuda::Stream stream) {
  std::vector<std::byte> bytes(memory.size.count());
  Must(bench::CopyAndWait(device, gpu::AddressOf(bytes.data()), memory.address, memory.size,
                          stream));
  return bytes;
}

void Upload(const gpu::Memory& memory, const std::vector<std::byte>& bytes,
            const gpu::Device& device) {
  Must(bench::CopyAndWait(device, memory.address, gpu::AddressOf(bytes.data()),
                          Bytes(bytes.size())));
}

std::vector<std::byte> Payload(std::string_view name, Bytes size) {
  std::vector<std::byte> bytes(size.count());
  bench::FillPayload(name, 0, bytes);
  return bytes;
}

gpu::Memory KeepBusy(const gpu::Stream& stream) {
  const gpu::Device::Scope scope(Gpu());
  const gpu::Memory host = Must(gpu::Memory::AllocatePinned(Gpu(), MiB(8)));
  const gpu::Memory scratch = Must(gpu::Memory::Allocate(Gpu(), host.size));
  for (int i = 0; i < 300; ++i)
    Must(KVTIER_CUDA(MemcpyAsync, scratch.address, host.address, host.size.count(), stream.handle));
  return {.owner = std::make_shared<std::array<gpu::Memory, 2>>(std::array{host, scratch})};
}

DeviceWorker::DeviceWorker(const std::string& runtime_dir, Bytes page, uint32_t blocks,
                           const gpu::Device& gpu)
    : device(gpu),
      layout(LayerMajor(page, blocks)),
      memory(Must(gpu::Memory::Allocate(device, page * blocks * kPlanes))),
      client({.runtime_dir = runtime_dir}),
      space(Must(client.Open(TestWorker::Spec()))),
      region(Must(client.Register({Buffer::Device(gpu::PointerTo(memory.address), memory.size)},
                                  layout))) {}

DeviceWorker::~DeviceWorker() { client.Unregister(region).IgnoreError(); }

KeyChain DeviceWorker::Keys(uint32_t name) const { return ChainNamed(name, layout.block_count); }

std::vector<Placement> DeviceWorker::Place(uint32_t length) const {
  std::vector<Placement> placements;
  for (uint32_t position = 0; position < length; ++position)
    placements.push_back({position, 0, region, {.blocks = {position}}});
  return placements;
}

PublishResult DeviceWorker::Publish(uint32_t name, const TransferOptions& options) {
  Upload(memory, Content(name), device);
  return client.Publish(space, Keys(name), Place(layout.block_count), options).Wait();
}

LoadResult DeviceWorker::Restore(uint32_t name, const TransferOptions& options) {
  Upload(memory, std::vector<std::byte>(memory.size.count()), device);
  Lease lease = client.Acquire(space, Keys(name));
  last_hit = lease.hit();
  LoadResult result = client.Load(lease, Place(lease.length()), options).Wait();
  lease.Release();
  const std::vector<std::byte> expected = Content(name);
  const std::vector<std::byte> found = Download(memory, device);
  for (const Plane& plane : layout.planes) {
    const size_t at = plane.offset.count();
    if (std::memcmp(&found[at], &expected[at], (plane.run * result.valid_length).count()) != 0)
      FAIL("the plane at " << at << " came back wrong");
  }
  return result;
}

}  // namespace kvtier
