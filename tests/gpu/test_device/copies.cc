// The copy engines, and the copy kernel, whose body runs on the host in place of its PTX.
#include <algorithm>
#include <cstring>
#include <vector>

#include "gpu/copy_kernel.h"
#include "tests/gpu/test_device/streams.h"

namespace kvtier::gpu::test_device {
namespace {

// The address of each is the handle of that GPU's module, and of the function in it.
std::array<char, kGpuCount> modules;

void* CurrentModule() { return &modules.at(CurrentGpu()); }

Result EnqueueCopies(cuda::Stream stream, std::vector<Piece> pieces, bool takes_host_addresses) {
  std::shuffle(pieces.begin(), pieces.end(), Random());
  return Enqueue(stream, [pieces = std::move(pieces), takes_host_addresses](Moment queued) {
    for (const Piece& piece : pieces) {
      const WorkView view(queued, takes_host_addresses);
      char* to = view.Resolve(piece.to, piece.size, Use::kWrite);
      const char* from = view.Resolve(piece.from, piece.size, Use::kRead);
      if (StickyError() != cuda::kSuccess) return;
      std::memcpy(to, from, piece.size);
    }
  });
}

void RunKernel(Moment queued, Address list, unsigned count, unsigned threads) {
  const WorkView view(queued);
  const auto* listed =
      reinterpret_cast<const Piece*>(view.Resolve(list, count * sizeof(Piece), Use::kRead));
  if (listed == nullptr) return;
  if (count > 0 && IsOn("lossy")) --count;
  std::vector<Piece> pieces(listed, listed + count);
  for (Piece& piece : pieces) {
    piece.to = reinterpret_cast<uint64_t>(view.Resolve(piece.to, piece.size, Use::kWrite));
    piece.from = reinterpret_cast<uint64_t>(view.Resolve(piece.from, piece.size, Use::kRead));
  }
  for (unsigned thread = threads; thread-- > 0 && StickyError() == cuda::kSuccess;)
    CopyPieces(pieces.data(), count, thread, threads);
}

}  // namespace

TEST_DEVICE_CALL cuMemcpyAsync(Address to, Address from, size_t size, cuda::Stream stream) {
  return EnqueueCopies(stream, {{to, from, size}}, /*takes_host_addresses=*/true);
}

TEST_DEVICE_CALL cuMemcpyBatchAsync_v2(const Address* to, const Address* from, const size_t* sizes,
                                       size_t count, const cuda::CopyAttributes* attributes,
                                       const size_t* first_pieces, size_t attribute_count,
                                       cuda::Stream stream) {
  if (IsDefault(stream) || attribute_count == 0 || attribute_count > count ||
      first_pieces[0] != 0 || attributes->source_access == 0)
    return kInvalidValue;
  if (IsOn("lossy")) --count;
  std::vector<Piece> pieces(count);
  for (size_t i = 0; i < count; ++i) pieces[i] = {to[i], from[i], sizes[i]};
  return EnqueueCopies(stream, std::move(pieces), /*takes_host_addresses=*/false);
}

TEST_DEVICE_CALL cuModuleLoadData(cuda::Module* module, const void* image) {
  TEST_DEVICE_CHECK(CheckContext());
  const std::string_view text = static_cast<const char*>(image);
  for (const std::string& needed : {std::string(".version "), std::string(".target "),
                                    ".entry " + std::string(kCopyKernelName)}) {
    if (text.find(needed) == text.npos) return kInvalidPtx;
  }
  *module = static_cast<cuda::Module>(CurrentModule());
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuModuleUnload(cuda::Module /*module*/) { return CheckContext(); }

TEST_DEVICE_CALL cuModuleGetFunction(cuda::Function* function, cuda::Module module,
                                     const char* name) {
  TEST_DEVICE_CHECK(CheckContext());
  if (module != CurrentModule()) return kInvalidHandle;
  *function = static_cast<cuda::Function>(CurrentModule());
  return std::strcmp(name, kCopyKernelName) == 0 ? cuda::kSuccess : kNotFound;
}

TEST_DEVICE_CALL cuLaunchKernel(cuda::Function function, unsigned blocks, unsigned /*y*/,
                                unsigned /*z*/, unsigned threads, unsigned /*y*/, unsigned /*z*/,
                                unsigned /*shared_bytes*/, cuda::Stream stream, void** arguments,
                                void** /*extra*/) {
  TEST_DEVICE_CHECK(CheckContext());
  if (function != CurrentModule()) return kInvalidHandle;
  if (blocks == 0 || threads != kThreadsPerBlock) return kInvalidValue;
  return Enqueue(stream, [list = *static_cast<Address*>(arguments[0]),
                          count = *static_cast<unsigned*>(arguments[1]), total = blocks * threads](
                             Moment queued) { RunKernel(queued, list, count, total); });
}

}  // namespace kvtier::gpu::test_device
