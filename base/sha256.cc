#include "base/sha256.h"

#include <openssl/sha.h>

#include "base/binary.h"

namespace kvtier {

Digest Sha256(std::string_view bytes) {
  Digest digest;
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), digest.data());
  return digest;
}

FieldHasher& FieldHasher::Add(std::string_view tag, std::string_view value) {
  for (const std::string_view part : {tag, value}) {
    AppendBinary(framed_, uint64_t{part.size()});
    framed_ += part;
  }
  return *this;
}

FieldHasher& FieldHasher::Add(std::string_view tag, uint64_t value) {
  std::string bytes;
  AppendBinary(bytes, value);
  return Add(tag, bytes);
}

}  // namespace kvtier
