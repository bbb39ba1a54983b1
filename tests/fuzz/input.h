#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

#include "base/binary.h"
#include "base/errors.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace kvtier {

// Cuts a fuzzer's bytes into values, and gives zeros once they run out.
class FuzzInput {
 public:
  FuzzInput(const uint8_t* data, size_t size) : rest_(reinterpret_cast<const char*>(data), size) {}

  uint8_t Byte() { return Take<uint8_t>(); }
  // Mostly small, so that it passes checks, and sometimes near where arithmetic wraps around.
  uint64_t Number() {
    const uint8_t first = Byte();
    if (first < 240) return first;
    if (first < 248) return Take<uint64_t>();
    const unsigned shift = Byte() % 64;
    return (first < 252 ? uint64_t{1} << shift : 0) - Byte();
  }
  std::string_view Text(size_t size) {
    const std::string_view text = rest_.substr(0, size);
    rest_.remove_prefix(text.size());
    return text;
  }
  bool empty() const { return rest_.empty(); }

 private:
  template <typename Value>
  Value Take() {
    Value value = 0;
    return ConsumeBinary(rest_, value) ? value : 0;
  }

  std::string_view rest_;
};

}  // namespace kvtier
