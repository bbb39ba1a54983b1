// `kvtier doctor`: tries what a daemon and its workers need of this machine, as this process's user
// and within its limits.
#pragma once

#include <string>
#include <vector>

#include "daemon/config.h"

namespace kvtier::daemon {

struct Diagnosis {
  // kWarn: a daemon runs, but is slower or has less than it could. kFail: something cannot run.
  enum Verdict : uint8_t { kOk, kWarn, kFail };

  std::string check;
  Verdict verdict = kOk;
  std::string finding;
  std::string fix;  // Empty if nothing is wrong, or if `finding` says what to do.
};

// `problems` are those that ReadConfig has found. It leaves no file behind.
std::vector<Diagnosis> Diagnose(Config config, Problems problems);

std::string DiagnosesAsText(const std::vector<Diagnosis>& diagnoses);
std::string DiagnosesAsJson(const std::vector<Diagnosis>& diagnoses);

}  // namespace kvtier::daemon
