// Fixed-width little-endian integers, for hashed and stored formats.
#pragma once

#include <bit>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

namespace kvtier {

static_assert(std::endian::native == std::endian::little);

template <typename Value>
void AppendBinary(std::string& out, const Value& value) {
  static_assert(std::has_unique_object_representations_v<Value>);
  out.append(reinterpret_cast<const char*>(&value), sizeof value);
}

// Takes one value off the front of `in`. Returns false if too few bytes are left.
template <typename Value>
[[nodiscard]] bool ConsumeBinary(std::string_view& in, Value& value) {
  static_assert(std::has_unique_object_representations_v<Value>);
  if (in.size() < sizeof value) return false;
  std::memcpy(&value, in.data(), sizeof value);
  in.remove_prefix(sizeof value);
  return true;
}

}  // namespace kvtier
