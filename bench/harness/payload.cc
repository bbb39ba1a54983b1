#include "bench/harness/payload.h"

#include <cstring>

#include "base/binary.h"
#include "base/errors.h"
#include "base/sha256.h"

namespace kvtier::bench {
namespace {

constexpr size_t kWord = sizeof(uint64_t);

// An arithmetic sequence with an odd step never repeats a word, so misplaced bytes show too.
struct Words {
  Words(std::string_view key, uint64_t part) {
    const Digest digest = FieldHasher().Add("key", key).Add("part", part).Finish();
    std::string_view seed = AsText(digest);
    KVTIER_INVARIANT(ConsumeBinary(seed, value) && ConsumeBinary(seed, step));
    step |= 1;
  }

  uint64_t value = 0;
  uint64_t step = 0;
};

}  // namespace

void FillPayload(std::string_view key, uint64_t part, std::span<std::byte> out) {
  auto [value, step] = Words(key, part);
  size_t at = 0;
  for (; at + kWord <= out.size(); at += kWord, value += step)
    std::memcpy(out.data() + at, &value, kWord);
  for (; at < out.size(); ++at, value >>= 8) out[at] = static_cast<std::byte>(value);
}

bool IsPayload(std::string_view key, uint64_t part, std::span<const std::byte> bytes) {
  auto [value, step] = Words(key, part);
  uint64_t difference = 0;
  size_t at = 0;
  for (; at + kWord <= bytes.size(); at += kWord, value += step) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data() + at, kWord);
    difference |= word ^ value;
  }
  for (; at < bytes.size(); ++at, value >>= 8)
    difference |= static_cast<uint8_t>(bytes[at] ^ static_cast<std::byte>(value));
  return difference == 0;
}

}  // namespace kvtier::bench
