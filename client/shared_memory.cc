#include <fcntl.h>

#include "base/errors.h"
#include "base/huge_pages.h"
#include "base/posix.h"
#include "base/size_text.h"
#include "kvtier/memory.h"

namespace kvtier {

struct SharedMemory::State {
  UniqueFd fd;
  Mapping mapping;
};

absl::StatusOr<SharedMemory> SharedMemory::Create(Bytes size) {
  if (size == Bytes(0)) return Invalid("shared memory needs a size of at least one byte");
  KVTIER_ASSIGN_OR_RETURN(UniqueFd fd, CreateMemfd("kvtier-region", size));
  if (fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    return SystemError(errno, "cannot seal {} of shared memory", FormatSize(size));
  }
  KVTIER_ASSIGN_OR_RETURN(Mapping mapping,
                          Mapping::Create(fd.get(), size, Mapping::Access::kReadWrite));
  PopulateWithHugePages(mapping.data(), size);
  SharedMemory memory;
  memory.state_ = std::make_shared<State>(State{std::move(fd), std::move(mapping)});
  return memory;
}

std::span<std::byte> SharedMemory::bytes() const {
  return {state_->mapping.data(), state_->mapping.size().count()};
}

Buffer SharedMemory::buffer() const { return Buffer::Memfd(state_->fd.get()); }

}  // namespace kvtier
