#include "bench/harness/temp_dir.h"

#include <cstdlib>

#include "base/errors.h"

namespace kvtier::bench {

absl::StatusOr<TempDir> TempDir::Create(const std::string& parent) {
  const char* preferred = std::getenv("TMPDIR");
  const std::string place = !parent.empty()                              ? parent
                            : preferred != nullptr && *preferred != '\0' ? preferred
                                                                         : "/var/tmp";
  std::string path = place + "/kvtier-XXXXXX";
  if (mkdtemp(path.data()) == nullptr)
    return SystemError(errno, "cannot create a directory in {}", place);
  TempDir dir;
  dir.path_.reset(new std::filesystem::path(path), [](const std::filesystem::path* created) {
    std::error_code ignored;
    std::filesystem::remove_all(*created, ignored);
    delete created;
  });
  return dir;
}

}  // namespace kvtier::bench
