#pragma once

#include <cstdint>

namespace kvtier {

// What a resize does with a store's free space. Each includes those before it.
enum class Reclaim : uint8_t {
  kExcess,  // Gives the file system back only what lies beyond the store's size.
  kAll,     // Gives back all free space, of the index too. The space stays usable.
  kErase,   // Leaves no byte of a removed segment, its key or its note in any file.
};

}  // namespace kvtier
