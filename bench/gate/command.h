#pragma once

#include <string>

#include "base/command_line.h"
#include "bench/gate/experiment.h"

namespace kvtier::bench::gate {

// `kvtier-bench gate`. Only a rejection exits with 1: an error on the way leaves no verdict.
class GateCommand {
 public:
  explicit GateCommand(Command& program);

  bool chosen() const { return command_.chosen(); }
  int Run() const;

 private:
  int Measure() const;
  int JudgeAgain() const;
  absl::Status CheckOutputIsNew() const;
  absl::Status CreateOutput() const;
  int Report(const Samples& samples) const;
  int NoVerdict(const absl::Status& status) const;

  Command command_;
  ExperimentOptions options_;
  std::string out_;
  std::string from_;
};

}  // namespace kvtier::bench::gate
