#pragma once

#include <sched.h>

#include <catch2/catch.hpp>
#include <functional>
#include <ostream>
#include <string>
#include <thread>

#include "base/errors.h"
#include "kvtier/results.h"

namespace kvtier {

template <typename Tag>
std::ostream& operator<<(std::ostream& out, Quantity<Tag> value) {
  return out << value.count();
}

inline void Must(const absl::Status& status) { REQUIRE(status == absl::OkStatus()); }

template <typename Value>
Value Must(absl::StatusOr<Value> result) {
  Must(result.status());
  return *std::move(result);
}

// Matches an error with this code whose message has all of these words.
class IsError : public Catch::MatcherBase<absl::Status> {
 public:
  template <typename... Words>
  explicit IsError(Code code, Words... words) : code_(code), words_{std::string(words)...} {}

  bool match(const absl::Status& status) const override {
    for (const std::string& word : words_) {
      if (Message(status).find(word) == std::string_view::npos) return false;
    }
    return status.code() == code_;
  }

  std::string describe() const override {
    return "is " + absl::StatusCodeToString(code_) + " and mentions " +
           Catch::Detail::stringify(words_);
  }

 private:
  Code code_;
  std::vector<std::string> words_;
};

// The CPUs that this thread may run on.
inline size_t UsableCpus() {
  cpu_set_t cpus{};
  sched_getaffinity(0, sizeof cpus, &cpus);
  return CPU_COUNT(&cpus);
}

// For what another process or thread does in its own time. The limit only ends a failing test.
inline bool Eventually(const std::function<bool()>& condition) {
  for (const Time deadline = Clock::now() + std::chrono::seconds(30); !condition();) {
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

}  // namespace kvtier
