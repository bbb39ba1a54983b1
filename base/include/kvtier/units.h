#pragma once

#include <chrono>
#include <compare>
#include <cstdint>

namespace kvtier {

// A count that cannot be mixed up with a count of something else.
template <typename Tag>
class Quantity {
 public:
  constexpr Quantity() = default;
  constexpr explicit Quantity(uint64_t count) : count_(count) {}

  constexpr uint64_t count() const { return count_; }

  constexpr Quantity& operator+=(Quantity other) { return *this = *this + other; }
  constexpr Quantity& operator-=(Quantity other) { return *this = *this - other; }
  friend constexpr Quantity operator+(Quantity a, Quantity b) {
    return Quantity(a.count_ + b.count_);
  }
  friend constexpr Quantity operator-(Quantity a, Quantity b) {
    return Quantity(a.count_ - b.count_);
  }
  friend constexpr Quantity operator*(Quantity a, uint64_t n) { return Quantity(a.count_ * n); }
  friend constexpr Quantity operator/(Quantity a, uint64_t n) { return Quantity(a.count_ / n); }
  friend constexpr uint64_t operator/(Quantity a, Quantity b) { return a.count_ / b.count_; }
  friend constexpr Quantity operator%(Quantity a, Quantity b) {
    return Quantity(a.count_ % b.count_);
  }
  friend constexpr bool operator==(Quantity, Quantity) = default;
  friend constexpr std::strong_ordering operator<=>(Quantity a, Quantity b) {
    return a.count_ <=> b.count_;
  }

 private:
  uint64_t count_ = 0;
};

using Bytes = Quantity<struct BytesTag>;
using Tokens = Quantity<struct TokensTag>;

constexpr Bytes KiB(uint64_t n) { return Bytes(n << 10); }
constexpr Bytes MiB(uint64_t n) { return Bytes(n << 20); }
constexpr Bytes GiB(uint64_t n) { return Bytes(n << 30); }

template <typename Tag>
constexpr Quantity<Tag> RoundDown(Quantity<Tag> value, Quantity<Tag> unit) {
  return value - value % unit;
}

template <typename Tag>
constexpr Quantity<Tag> RoundUp(Quantity<Tag> value, Quantity<Tag> unit) {
  return RoundDown(value + unit - Quantity<Tag>(1), unit);
}

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

constexpr double Seconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

constexpr Duration FromSeconds(double seconds) {
  return std::chrono::round<Duration>(std::chrono::duration<double>(seconds));
}

}  // namespace kvtier
