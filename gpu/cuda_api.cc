#include "gpu/cuda_api.h"

#include <dlfcn.h>

#include "base/errors.h"

namespace kvtier::gpu::cuda {
namespace {

Api functions;

template <typename Pointer>
bool Resolve(void* library, const char* symbol, Pointer& function) {
  function = reinterpret_cast<Pointer>(dlsym(library, symbol));
  return function != nullptr;
}

absl::Status LoadOnce() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr)
    return Error(Code::kFailedPrecondition, "no NVIDIA driver is installed ({})", dlerror());
#define KVTIER_RESOLVE(name, suffix, ...)                                                \
  if (!Resolve(library, "cu" #name #suffix, functions.name)) {                           \
    return Error(Code::kFailedPrecondition, "the NVIDIA driver is too old: it lacks {}", \
                 "cu" #name #suffix);                                                    \
  }
  KVTIER_CUDA_FUNCTIONS(KVTIER_RESOLVE)
#undef KVTIER_RESOLVE
  Resolve(library, "cuMemcpyBatchAsync_v2", functions.MemcpyBatchAsync_v2);
  Resolve(library, "cuMemcpyBatchAsync", functions.MemcpyBatchAsync_v1);
  const absl::Status status = KVTIER_CUDA(Init, 0);
  return status.ok() ? status
                     : Error(Code::kFailedPrecondition,
                             "the NVIDIA driver finds no usable GPU ({})", Message(status));
}

}  // namespace

absl::Status Load() {
  static const absl::Status status = LoadOnce();
  return status;
}

const Api& api() { return functions; }

absl::Status Check(Result result, const char* function) {
  if (result == kSuccess) return absl::OkStatus();
  const char* name = nullptr;
  functions.GetErrorName(result, &name);
  return Error(result == kOutOfMemory ? Code::kResourceExhausted : Code::kInternal,
               "{} failed with {}", function, name == nullptr ? std::to_string(result) : name);
}

}  // namespace kvtier::gpu::cuda
