// Tests tagged [soak] are short by default, and long under ./dev soak.
#pragma once

#include <fmt/format.h>

#include <cstdlib>

namespace kvtier {

inline bool IsSoak() { return std::getenv("KVTIER_SOAK") != nullptr; }

template <typename... Args>
void ReportFigure(fmt::format_string<Args...> format, Args&&... args) {
  if (IsSoak()) fmt::print("{}\n", fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace kvtier
