#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/command_line.h"
#include "client/admin.h"
#include "client/cli/tenant_limits.h"

namespace kvtier {

// kvtier prune, clear, invalidate, pin, unpin and limits.
class UpkeepCommands {
 public:
  explicit UpkeepCommands(Command& program);

  std::vector<Command*> commands() {
    return {&prune_, &clear_, &invalidate_, &pin_, &unpin_, &limits_};
  }
  // Runs the one that was chosen, and gives the exit code.
  int Run(const Admin& admin, bool json);

 private:
  absl::Status CheckFlags();
  std::optional<std::string> NamedTenant() const;
  // What the command would destroy; empty if nothing.
  std::string Danger(const v1::StatusReply& status, const v1::ListReply& list) const;
  absl::Status Remove(const Admin& admin, bool json) const;
  absl::Status Pin(const Admin& admin, bool json) const;
  absl::Status SetLimits(const Admin& admin, bool json) const;

  Command prune_;
  Command clear_;
  Command invalidate_;
  Command pin_;
  Command unpin_;
  Command limits_;
  TenantLimitFlags tenant_limits_{limits_};
  std::string model_;
  std::string tenant_;
  std::string key_;
  uint64_t idle_seconds_ = 86400;
  Bytes to_;
  Bytes ssd_;
  Bytes min_free_;
  bool yes_ = false;
};

}  // namespace kvtier
