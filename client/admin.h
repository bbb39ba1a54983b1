// The Admin service, for the kvtier command, the benchmarks and the tests.
#pragma once

#include <optional>
#include <string>

#include "client/channel.h"
#include "kvtier/results.h"
#include "kvtier/v1/admin.pb.h"

namespace kvtier {

class Admin {
 public:
  // Fails at once if no daemon runs there.
  static absl::StatusOr<Admin> Connect(const std::string& runtime_dir);

  absl::StatusOr<v1::StatusReply> Status(Duration timeout = std::chrono::seconds(10)) const;
  absl::StatusOr<v1::ListReply> List() const;
  absl::StatusOr<v1::CheckReply> Check(Duration timeout = std::chrono::seconds(10)) const;
  absl::StatusOr<v1::FlushReply> Flush(Duration timeout = std::chrono::minutes(10)) const;
  // Waits for the writes that are queued, and adds none.
  absl::Status Settle() const;
  absl::StatusOr<v1::DecisionsReply> Decisions(uint64_t most) const;
  absl::StatusOr<v1::Removal> Prune(const v1::PruneRequest& request) const;
  // An empty model means every model, but an empty tenant is the default tenant.
  absl::StatusOr<v1::Removal> Clear(const std::string& model,
                                    const std::optional<std::string>& tenant = std::nullopt) const;
  absl::StatusOr<v1::Removal> Invalidate(const std::string& model) const;
  absl::StatusOr<v1::PinReply> Pin(const v1::PinRequest& request) const;
  absl::StatusOr<v1::LimitsReply> SetLimits(const v1::SetLimitsRequest& request) const;
  absl::StatusOr<v1::ReloadStatus> Reload() const;
  absl::Status SetClock(Duration time) const;
  // Reading it gives RecordReply messages.
  std::unique_ptr<client::Stream> Record(const std::string& model,
                                         client::Canceller& canceller) const;

 private:
  explicit Admin(client::Channel channel) : channel_(std::move(channel)) {}

  template <typename Reply>
  absl::StatusOr<Reply> Call(const char* method, const client::Proto& request,
                             Duration timeout = std::chrono::seconds(10)) const;

  client::Channel channel_;
};

// All zeros if the daemon has no such tier.
const v1::TierStatus& TierIn(const v1::StatusReply& status, Tier tier);

}  // namespace kvtier
