// Checks on what kvtier's programs print.
#pragma once

#include <nlohmann/json.hpp>

#include "tests/support/checks.h"
#include "tests/support/test_daemon.h"

namespace kvtier {

inline nlohmann::json RunForJson(std::vector<std::string> arguments) {
  arguments.emplace_back("--json");
  const Ran ran = RunProgram(arguments);
  CAPTURE(ran.err);
  REQUIRE(ran.code == 0);
  return nlohmann::json::parse(ran.out);
}

inline void CheckRefused(const std::vector<std::string>& arguments, int code,
                         const std::string& words) {
  const Ran ran = RunProgram(arguments);
  CHECK(ran.code == code);
  CHECK_THAT(ran.err, Catch::Contains(words));
}

}  // namespace kvtier
