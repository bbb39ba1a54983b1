#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>
#include <string_view>
#include <type_traits>

#include "kvtier/results.h"

namespace kvtier {

template <typename Enum>
constexpr size_t Index(Enum value) {
  static_assert(std::is_enum_v<Enum>);
  return static_cast<size_t>(value);
}

// `names` lists an enum's values in order. A value from a newer peer is "unknown".
template <typename Enum>
constexpr std::string_view NameFrom(Enum value, std::initializer_list<std::string_view> names) {
  return Index(value) < names.size() ? names.begin()[Index(value)] : "unknown";
}

// One value for each of an enum's `kSize` members.
template <typename Enum, size_t kSize, typename Value>
class EnumArray {
 public:
  Value& operator[](Enum key) { return values_[Index(key)]; }
  const Value& operator[](Enum key) const { return values_[Index(key)]; }

 private:
  std::array<Value, kSize> values_{};
};

template <typename Value>
using PerTier = EnumArray<Tier, kTiers.size(), Value>;

}  // namespace kvtier
