// The programs' flags and exit codes. It wraps CLI11, whose header is slow to compile.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kvtier/units.h"

namespace CLI {
class App;
}

namespace kvtier {

enum ExitCode : int { kExitSuccess = 0, kExitFailure = 1, kExitUsage = 2, kExitNoData = 3 };

// A program or one of its subcommands. Parse fills the `target` variables, so they must outlive it.
// A target's initial value is the default. A name without dashes is a positional argument.
class Command {
 public:
  enum Need { kOptional, kRequired };

  Command(const std::string& name, const std::string& help);

  Command Subcommand(const std::string& name, const std::string& help);

  void Flag(const std::string& name, bool& target, const std::string& help);
  void Option(const std::string& name, std::string& target, const std::string& help,
              Need need = kOptional);
  void Option(const std::string& name, Bytes& target, const std::string& help,
              Need need = kOptional);
  void Option(const std::string& name, uint64_t& target, uint64_t least, uint64_t most,
              const std::string& help, Need need = kOptional);
  void Choice(const std::string& name, std::string& target, const std::vector<std::string>& choices,
              const std::string& help);
  // These take values with commas between them.
  void List(const std::string& name, std::vector<Bytes>& target, const std::string& help);
  void List(const std::string& name, std::vector<std::string>& target,
            const std::vector<std::string>& choices, const std::string& help);
  // Collects a value each time the option is given. An "on|off" option may come without one.
  void Repeated(const std::string& name, const std::string& value_name,
                std::vector<std::string>& target, const std::string& help);

  // Returns an exit code if the program should stop, after printing help, version or a usage error.
  std::optional<int> Parse(int argc, const char* const* argv);
  bool chosen() const;
  bool given(const std::string& option) const;

  // Prints the message if `status` is an error, and returns the exit code for `status`.
  int Finish(const absl::Status& status) const;
  // Prints the error and returns kExitUsage. Use it for flags that contradict each other.
  int UsageError(const absl::Status& status) const;

 private:
  explicit Command(std::shared_ptr<CLI::App> app) : app_(std::move(app)) {}

  std::shared_ptr<CLI::App> app_;
};

}  // namespace kvtier
