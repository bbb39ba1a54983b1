// Errors are absl::Status values whose message says what was wrong, with the value, and what to do.
#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace kvtier {

using Code = absl::StatusCode;

template <typename... Args>
absl::Status Error(Code code, fmt::format_string<Args...> format, Args&&... args) {
  return {code, fmt::format(format, std::forward<Args>(args)...)};
}

template <typename... Args>
absl::Status Invalid(fmt::format_string<Args...> format, Args&&... args) {
  return Error(Code::kInvalidArgument, format, std::forward<Args>(args)...);
}

// Appends the text of the errno value `error`.
template <typename... Args>
absl::Status SystemError(int error, fmt::format_string<Args...> format, Args&&... args) {
  return absl::ErrnoToStatus(error, fmt::format(format, std::forward<Args>(args)...));
}

inline std::string_view Message(const absl::Status& status) {
  return {status.message().data(), status.message().size()};
}

// Puts "`where`: " before the message of an error.
absl::Status Within(std::string_view where, const absl::Status& status);

[[noreturn]] void InvariantFailed(const char* condition, const char* file, int line);

}  // namespace kvtier

#define KVTIER_RETURN_IF_ERROR(expression)                                     \
  do {                                                                         \
    if (absl::Status failure_ = (expression); !failure_.ok()) return failure_; \
  } while (false)

#define KVTIER_JOIN_(a, b) a##b
#define KVTIER_JOIN(a, b) KVTIER_JOIN_(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` is a declaration.
#define KVTIER_ASSIGN_OR_RETURN(target, ...)                                                \
  auto KVTIER_JOIN(result_, __LINE__) = (__VA_ARGS__);                                      \
  if (!KVTIER_JOIN(result_, __LINE__).ok()) return KVTIER_JOIN(result_, __LINE__).status(); \
  target = *std::move(KVTIER_JOIN(result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

// Checked in every build: a cache that has lost track of its memory must stop, not serve.
#define KVTIER_INVARIANT(condition) \
  ((condition) ? void() : ::kvtier::InvariantFailed(#condition, __FILE__, __LINE__))
