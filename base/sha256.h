#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "kvtier/namespace.h"

namespace kvtier {

Digest Sha256(std::string_view bytes);

inline std::string_view AsText(const Digest& digest) {
  return {reinterpret_cast<const char*>(digest.data()), digest.size()};
}

// Hashes a sequence of tagged fields. Tags and values are framed by their lengths, so no two
// different sequences give the same input to SHA-256.
class FieldHasher {
 public:
  FieldHasher& Add(std::string_view tag, std::string_view value);
  FieldHasher& Add(std::string_view tag, uint64_t value);
  Digest Finish() const { return Sha256(framed_); }

 private:
  std::string framed_;
};

}  // namespace kvtier
