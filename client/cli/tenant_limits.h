#pragma once

#include <optional>
#include <string>

#include "base/command_line.h"
#include "client/admin.h"

namespace kvtier {

// The flags that go with kvtier limits --tenant.
class TenantLimitFlags {
 public:
  explicit TenantLimitFlags(Command& limits);

  // Call it first. An error is one of usage.
  absl::Status Parse(const std::optional<std::string>& tenant);
  // What the new limits would evict; empty if nothing.
  std::string Danger(const v1::ListReply& list) const;
  absl::Status Apply(const Admin& admin, bool json) const;

 private:
  const Command& command_;
  uint64_t weight_ = 0;
  Bytes ram_reserve_;
  Bytes ssd_reserve_;
  std::string ram_limit_;
  std::string ssd_limit_;
  v1::TenantLimits limits_;
};

}  // namespace kvtier
