#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "kvtier/units.h"

namespace kvtier {

struct CopyRoutine {
  std::string_view name;
  void (*copy)(std::byte* to, const std::byte* from, size_t size);
};

// The routines for large transfers that this CPU can run, best first. The last is memcpy.
const std::vector<CopyRoutine>& CopyRoutines();

// Copies the pieces of one transfer. A large transfer uses streaming stores, even for small
// pieces: they do not read the destination first, and leave the CPU's cache to the engine. Other
// threads see the bytes once this object is destroyed.
class HostCopier {
 public:
  explicit HostCopier(Bytes transfer_size);
  explicit HostCopier(const CopyRoutine& routine) : routine_(routine) {}
  ~HostCopier();
  HostCopier(const HostCopier&) = delete;
  HostCopier& operator=(const HostCopier&) = delete;

  void Copy(std::byte* to, const std::byte* from, Bytes size) const {
    routine_.copy(to, from, size.count());
  }

 private:
  const CopyRoutine& routine_;
};

}  // namespace kvtier
