#include "bench/harness/device_bytes.h"

#include "base/errors.h"

namespace kvtier::bench {

absl::Status CopyAndWait(const gpu::Device& device, gpu::Address to, gpu::Address from, Bytes size,
                         gpu::cuda::Stream stream) {
  KVTIER_USE_DEVICE(device);
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(MemcpyAsync, to, from, size.count(), stream));
  return KVTIER_CUDA(StreamSynchronize, stream);
}

absl::StatusOr<Bytes> FreeDeviceMemory(const gpu::Device& device) {
  KVTIER_USE_DEVICE(device);
  size_t free = 0;
  size_t total = 0;
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA(MemGetInfo, &free, &total));
  return Bytes(free);
}

}  // namespace kvtier::bench
