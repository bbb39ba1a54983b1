#include "base/size_text.h"

#include <array>
#include <charconv>
#include <cmath>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "base/errors.h"
#include "base/text.h"

namespace kvtier {
namespace {

constexpr double kLargestSize = 0x1p60;

std::optional<double> UnitBytes(std::string_view unit) {
  if (unit == "b") return 1;
  const size_t prefix = std::string_view("kmgtp").find(unit.front());
  if (prefix == std::string_view::npos) return std::nullopt;
  const std::string_view rest = unit.substr(1);
  if (rest.empty() || rest == "i" || rest == "ib") return std::pow(1024.0, prefix + 1);
  if (rest == "b") return std::pow(1000.0, prefix + 1);
  return std::nullopt;
}

}  // namespace

absl::StatusOr<Bytes> ParseSize(std::string_view text) {
  const std::string clean =
      absl::AsciiStrToLower(absl::StripAsciiWhitespace({text.data(), text.size()}));
  const char* end = clean.data() + clean.size();
  double number = 0;
  const auto [rest, error] = std::from_chars(clean.data(), end, number, std::chars_format::fixed);
  if (error != std::errc() || !std::isfinite(number) || number < 0) {
    return Invalid("{} is not a size; write it like 512MiB or 8GiB", Quoted(text));
  }
  const std::string unit(
      absl::StripLeadingAsciiWhitespace({rest, static_cast<size_t>(end - rest)}));
  if (unit.empty()) {
    if (number == 0) return Bytes(0);
    return Invalid("{} has no unit; write it like {}MiB or {}GiB", Quoted(text), clean, clean);
  }
  const std::optional<double> unit_bytes = UnitBytes(unit);
  if (!unit_bytes) {
    return Invalid(
        "{} has an unknown unit; use B, KiB, MiB, GiB, TiB, KB, MB, GB or TB, and a point for "
        "decimals",
        Quoted(text));
  }
  if (number * *unit_bytes > kLargestSize) return Invalid("{} is too large", Quoted(text));
  return Bytes(std::llround(number * *unit_bytes));
}

absl::StatusOr<uint64_t> ParseCount(std::string_view text, uint64_t least, uint64_t most) {
  uint64_t count = 0;
  if (absl::SimpleAtoi({text.data(), text.size()}, &count) && count >= least && count <= most)
    return count;
  return Invalid("{} is not a whole number from {} to {}", Quoted(text), least, most);
}

std::string FormatSize(Bytes size) {
  static constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(size.count());
  size_t unit = 0;
  for (; value >= 1024; value /= 1024) ++unit;
  return fmt::format("{:.{}f} {}", value, value == std::floor(value) ? 0 : 1, kUnits[unit]);
}

}  // namespace kvtier
