#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <filesystem>

#include "tests/gpu/test_device/state.h"

namespace kvtier::gpu::test_device {
namespace {

thread_local std::array<int, 16> context_stack;
thread_local size_t context_depth = 0;
std::array<char, kDeviceCount> contexts;
std::atomic<bool> faulted = false;

std::filesystem::path Directory() { return std::getenv("TEST_DEVICE_DIR"); }

}  // namespace

int CurrentDevice() { return context_depth == 0 ? -1 : context_stack.at(context_depth - 1); }

Result CheckContext() {
  return CurrentDevice() < 0 ? kInvalidContext : faulted ? kIllegalAddress : cuda::kSuccess;
}

void Fault() { faulted = true; }

bool IsFlagged(const std::string& name) {
  return access((Directory() / (name + "-" + std::to_string(getpid()))).c_str(), F_OK) == 0;
}

std::shared_ptr<SharedFile> SharedFile::Adopt(int fd) {
  struct stat info {};
  if (fd < 0 || flock(fd, LOCK_SH) != 0 || fstat(fd, &info) != 0) return nullptr;
  return std::shared_ptr<SharedFile>(new SharedFile{{}, fd, static_cast<size_t>(info.st_size)});
}

std::shared_ptr<SharedFile> SharedFile::Create(const std::string& kind, size_t size) {
  std::string path = Directory() / (kind + "-" + std::to_string(getpid()) + "-XXXXXX");
  const int fd = mkostemp(path.data(), O_CLOEXEC);
  if (ftruncate(fd, static_cast<off_t>(size)) != 0) return nullptr;
  std::shared_ptr<SharedFile> file = Adopt(fd);
  std::filesystem::path(path).filename().string().copy(file->name.data(), file->name.size() - 1);
  return file;
}

// As on a GPU, a process cannot open its own handles.
std::shared_ptr<SharedFile> SharedFile::Open(const cuda::IpcHandle& handle,
                                             const std::string& kind) {
  const std::string name(handle.data(), strnlen(handle.data(), handle.size()));
  if (!name.starts_with(kind) || name.starts_with(kind + "-" + std::to_string(getpid()) + "-"))
    return nullptr;
  return Adopt(open((Directory() / name).c_str(), O_RDWR | O_CLOEXEC));
}

size_t SharedFile::AllocatedBytes(const std::string& kind) {
  size_t total = 0;
  for (const auto& entry : std::filesystem::directory_iterator(Directory())) {
    if (!entry.path().filename().string().starts_with(kind)) continue;
    const int fd = open(entry.path().c_str(), O_RDONLY | O_CLOEXEC);
    if (flock(fd, LOCK_EX | LOCK_NB) != 0) total += entry.file_size();
    close(fd);
  }
  return total;
}

SharedFile::~SharedFile() { close(fd); }

TEST_DEVICE_CALL cuInit(unsigned /*flags*/) {
  return std::getenv("TEST_DEVICE_DIR") == nullptr ? 100 : cuda::kSuccess;
}

TEST_DEVICE_CALL cuGetErrorName(Result result, const char** name) {
  *name = result == kIllegalAddress      ? "CUDA_ERROR_ILLEGAL_ADDRESS"
          : result == cuda::kOutOfMemory ? "CUDA_ERROR_OUT_OF_MEMORY"
                                         : nullptr;
  return *name == nullptr ? kInvalidValue : cuda::kSuccess;
}

TEST_DEVICE_CALL cuDeviceGetCount(int* count) {
  *count = kDeviceCount;
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuDeviceGetName(char* name, int size, int /*device*/) {
  std::strncpy(name, "test device", size);
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuDeviceGetUuid_v2(cuda::Uuid* uuid, int device) {
  uuid->fill(static_cast<char>(0x11 * (device + 1)));
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuDevicePrimaryCtxRetain(cuda::Context* context, int device) {
  *context = reinterpret_cast<cuda::Context>(&contexts.at(device));
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuCtxPushCurrent_v2(cuda::Context context) {
  context_stack.at(context_depth++) =
      static_cast<int>(reinterpret_cast<char*>(context) - contexts.data());
  return cuda::kSuccess;
}

TEST_DEVICE_CALL cuCtxPopCurrent_v2(cuda::Context* /*context*/) {
  if (context_depth == 0) return kInvalidContext;
  --context_depth;
  return cuda::kSuccess;
}

}  // namespace kvtier::gpu::test_device
