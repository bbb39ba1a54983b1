#include "storage/small_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>

#include "base/errors.h"
#include "base/posix.h"

namespace kvtier {
namespace {

namespace fs = std::filesystem;

bool SyncParentOf(const fs::path& path) {
  const UniqueFd parent(open((path.has_parent_path() ? path.parent_path() : ".").c_str(),
                             O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // One that may be entered but not listed cannot be opened, and is left to the kernel.
  return parent.valid() ? fsync(parent.get()) == 0 : errno == EACCES;
}

}  // namespace

absl::StatusOr<std::optional<std::string>> ReadSmallFile(const fs::path& path) {
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid() && (errno == ENOENT || errno == ENOTDIR)) return std::nullopt;
  std::string content;
  std::array<char, 16384> piece{};
  for (ssize_t size = 0; file.valid() && size >= 0;) {
    content.append(piece.data(), size);
    size = read(file.get(), piece.data(), piece.size());
    if (size == 0) return content;
  }
  return absl::UnavailableError(SystemError(errno, "cannot read {}", path.string()).message());
}

absl::Status ReplaceSmallFile(const fs::path& path, std::string_view content) {
  const std::string draft = path.string() + ".new";
  const UniqueFd file(
      open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!file.valid()) return SystemError(errno, "cannot create {}", draft);
  errno = ENOSPC;  // What a short write means; it sets no errno.
  if (write(file.get(), content.data(), content.size()) != std::ssize(content) ||
      fsync(file.get()) != 0) {
    return SystemError(errno, "cannot write {}", path.string());
  }
  return RenameDurably(draft, path);
}

absl::Status RenameDurably(const fs::path& from, const fs::path& to) {
  if (rename(from.c_str(), to.c_str()) == 0 && SyncParentOf(to)) return absl::OkStatus();
  return SystemError(errno, "cannot write {}", to.string());
}

absl::Status CreatePrivateDirectory(const fs::path& path) {
  fs::path made;
  for (const fs::path& name : path) {
    made /= name;
    if (access(made.c_str(), F_OK) == 0) continue;
    if ((mkdir(made.c_str(), 0700) != 0 && errno != EEXIST) || !SyncParentOf(made))
      return SystemError(errno, "cannot create {}", made.string());
  }
  return absl::OkStatus();
}

fs::path NearestExisting(const fs::path& path) {
  std::error_code ignored;
  fs::path existing = fs::absolute(path, ignored);
  while (access(existing.c_str(), F_OK) != 0 && existing.has_relative_path())
    existing = existing.parent_path();
  return existing;
}

}  // namespace kvtier
