// Keys name cached KV. A prompt is cut into runs of tokens of equal length, called positions, and
// the KV of one position is stored as a segment. A prompt's keys, in order, are its chain.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kvtier/units.h"

namespace kvtier {

inline constexpr size_t kMaxKeyBytes = 64;

// Keys of one size, back to back in prompt order. Each key stands for the whole prompt up to the
// end of its position, and is the parent of the next key. A KeySpan does not own the bytes.
struct KeySpan {
  std::string_view packed;
  size_t key_bytes = 1;

  size_t size() const { return key_bytes == 0 ? 0 : packed.size() / key_bytes; }
  std::string_view operator[](size_t position) const {
    return packed.substr(position * key_bytes, key_bytes);
  }
  KeySpan First(size_t length) const { return {packed.substr(0, length * key_bytes), key_bytes}; }
  KeySpan From(size_t position) const { return {packed.substr(position * key_bytes), key_bytes}; }
};

// A KeySpan that owns its bytes. An engine that computes its own hashes fills it directly.
struct KeyChain {
  std::string packed;
  size_t key_bytes = 32;

  size_t size() const { return KeySpan(*this).size(); }
  operator KeySpan() const { return {packed, key_bytes}; }  // NOLINT(google-explicit-constructor)
};

// An image or other input that stands behind placeholder tokens.
struct Media {
  Tokens offset;
  std::string digest;
};

// What changes a prompt's KV besides its tokens and its namespace.
struct KeyContext {
  // A digest of the LoRA adapter's weights and scale. A name could be reused for other weights.
  std::string adapter;
  std::string salt;
  std::vector<Media> media;
};

// The name of HashTokens' scheme, for NamespaceSpec::hash_scheme.
inline constexpr std::string_view kTokenHashScheme = "kvtier-sha256-v1";

// One 32-byte key for each whole segment of `tokens`; docs/reference/protocol.md defines the chain.
KeyChain HashTokens(std::span<const uint32_t> tokens, Tokens tokens_per_segment,
                    const KeyContext& context = {});

}  // namespace kvtier
