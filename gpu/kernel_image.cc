#include "gpu/copy_engines.h"

namespace kvtier::gpu {

const void* KernelImage() {
#ifdef KVTIER_HAS_KERNEL_IMAGE
  alignas(16) static constexpr unsigned char kImage[] = {
#include "copy_kernel.fatbin.inc"
  };
  return kImage;
#else
  return nullptr;
#endif
}

}  // namespace kvtier::gpu
