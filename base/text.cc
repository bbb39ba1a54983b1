#include "base/text.h"

#include <fmt/format.h>

namespace kvtier {

std::string Quoted(std::string_view text) { return fmt::format("{:?}", text); }

std::string Percent(uint64_t part, uint64_t whole) {
  return whole == 0 ? "-"
                    : fmt::format("{:.1f}%",
                                  100.0 * static_cast<double>(part) / static_cast<double>(whole));
}

}  // namespace kvtier
