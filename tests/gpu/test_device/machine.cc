#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <random>

#include "tests/gpu/test_device/state.h"

namespace kvtier::gpu::test_device {
namespace {

// Follows the bytes of a memory file, and so travels with its fd.
struct Label {
  static constexpr uint64_t kMagic = 0x6b76'7465'7374'6770;
  uint64_t magic = 0;
  uint64_t creator = 0;
  int64_t gpu = 0;
};

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::string PathOf(std::string_view name) {
  return Variable("TEST_DEVICE_DIR").append("/").append(name);
}

// Unlike a PID, it is unique across namespaces.
uint64_t ThisProcess() {
  static const uint64_t id = [] {
    std::random_device random;
    return std::uniform_int_distribution<uint64_t>()(random);
  }();
  return id;
}

int OpenForAll(std::string_view name) {
  const int fd = open(PathOf(name).c_str(), O_RDONLY | O_CREAT | O_CLOEXEC, 0644);
  fchmod(fd, 0644);
  return fd;
}

// Keeps other processes from taking a file for free between its opening and its locking.
class MachineLock {
 public:
  MachineLock() : fd_(open(PathOf(".").c_str(), O_RDONLY | O_CLOEXEC)) {
    while (flock(fd_, LOCK_EX) != 0 && errno == EINTR) {
    }
  }
  ~MachineLock() {
    flock(fd_, LOCK_UN);  // A child that was forked meanwhile shares the lock.
    close(fd_);
  }

 private:
  int fd_;
};

// Deletes the memory files that nobody holds, and gives the size of the others.
size_t Sweep(int gpu, const MachineLock& /*held*/) {
  size_t total = 0;
  std::error_code no_directory;
  for (const auto& entry : std::filesystem::directory_iterator(PathOf("."), no_directory)) {
    if (!entry.path().filename().string().starts_with("memory" + std::to_string(gpu))) continue;
    const int fd = open(entry.path().c_str(), O_RDONLY | O_CLOEXEC);
    if (flock(fd, LOCK_EX | LOCK_NB) == 0) {
      unlink(entry.path().c_str());
    } else if (const off_t end = lseek(fd, 0, SEEK_END); end > 0) {
      total += end - sizeof(Label);
    }
    close(fd);
  }
  return total;
}

Label LabelOf(int fd) {
  struct stat info {};
  Label label;
  const bool found =
      fstat(fd, &info) == 0 && pread(fd, &label, sizeof label, info.st_size - sizeof label) > 0;
  return found ? label : Label{};
}

}  // namespace

bool IsOn(std::string_view switch_name) {
  const std::string name(switch_name);
  const auto exists = [](const std::string& file) {
    return access(PathOf(file).c_str(), F_OK) == 0;
  };
  const std::string process = Variable("TEST_DEVICE_NAME");
  return ("," + Variable("TEST_DEVICE_SWITCHES") + ",").find("," + name + ",") !=
             std::string::npos ||
         exists(name) || exists(name + "-" + std::to_string(getpid())) ||
         (!process.empty() && exists(name + "-" + process));
}

bool JoinMachine() {
  const std::string directory = Variable("TEST_DEVICE_DIR");
  chmod(directory.c_str(), 0777);
  return access(directory.c_str(), W_OK) == 0;
}

bool ClaimGpu(int gpu) {
  const MachineLock lock;
  const int claim = OpenForAll("gpu" + std::to_string(gpu));  // Held until the process ends.
  if (flock(claim, (IsOn("exclusive") ? LOCK_EX : LOCK_SH) | LOCK_NB) != 0) {
    close(claim);
    return false;
  }
  const std::string name = Variable("TEST_DEVICE_NAME");
  close(OpenForAll("context" + std::to_string(gpu) + "-" +
                   (name.empty() ? std::to_string(getpid()) : name)));
  return true;
}

size_t AllocatedBytes(int gpu) { return Sweep(gpu, MachineLock()); }

std::shared_ptr<MemoryFile> MemoryFile::Adopt(int fd) {
  const Label label = LabelOf(fd);
  if (label.magic != Label::kMagic || flock(fd, LOCK_SH) != 0) {
    close(fd);
    return nullptr;
  }
  const size_t size = lseek(fd, 0, SEEK_END) - sizeof label;
  return std::shared_ptr<MemoryFile>(new MemoryFile{{}, fd, size, static_cast<int>(label.gpu)});
}

std::shared_ptr<MemoryFile> MemoryFile::Create(int gpu, size_t size) {
  const MachineLock lock;
  if (IsOn("full") || size > kGpuBytes - Sweep(gpu, lock)) return nullptr;
  std::string path = PathOf("memory" + std::to_string(gpu) + "-XXXXXX");
  const int fd = mkostemp(path.data(), O_CLOEXEC);
  fchmod(fd, 0644);
  const Label label{Label::kMagic, ThisProcess(), gpu};
  if (pwrite(fd, &label, sizeof label, static_cast<off_t>(size)) < 0) {
    close(fd);
    return nullptr;
  }
  std::shared_ptr<MemoryFile> file = Adopt(fd);
  std::filesystem::path(path).filename().string().copy(file->name.data(), file->name.size() - 1);
  return file;
}

// As on a GPU, a process cannot open its own handles, and root is only another user.
std::shared_ptr<MemoryFile> MemoryFile::Open(const cuda::IpcHandle& handle) {
  const std::string name(handle.data(), strnlen(handle.data(), handle.size()));
  if (!name.starts_with("memory" + std::to_string(CurrentGpu()))) return nullptr;
  const MachineLock lock;
  Sweep(CurrentGpu(), lock);
  std::shared_ptr<MemoryFile> file = Adopt(open(PathOf(name).c_str(), O_RDWR | O_CLOEXEC));
  struct stat info {};
  if (!file || fstat(file->fd, &info) != 0 || info.st_uid != geteuid() ||
      LabelOf(file->fd).creator == ThisProcess())
    return nullptr;
  file->name = handle;
  return file;
}

MemoryFile::~MemoryFile() { close(fd); }

}  // namespace kvtier::gpu::test_device
