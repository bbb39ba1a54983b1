#include "client/admin.h"

#include "base/errors.h"
#include "base/runtime_dir.h"

namespace kvtier {
namespace {

constexpr std::chrono::minutes kDiskTime{10};

}  // namespace

absl::StatusOr<Admin> Admin::Connect(const std::string& runtime_dir) {
  KVTIER_ASSIGN_OR_RETURN(const std::string found, FindDaemon(runtime_dir));
  KVTIER_ASSIGN_OR_RETURN(client::Channel channel,
                          client::Channel::Connect(SocketPath(found, kAdminSocket)));
  return Admin(std::move(channel));
}

template <typename Reply>
absl::StatusOr<Reply> Admin::Call(const char* method, const client::Proto& request,
                                  Duration timeout) const {
  Reply reply;
  const absl::Status status = channel_.Call(method, request, reply, client::DeadlineAfter(timeout));
  if (absl::IsDeadlineExceeded(status))
    return Error(status.code(), "the daemon did not answer within {:g} s", Seconds(timeout));
  KVTIER_RETURN_IF_ERROR(status);
  return reply;
}

absl::StatusOr<v1::StatusReply> Admin::Status(Duration timeout) const {
  return Call<v1::StatusReply>("/kvtier.v1.Admin/Status", v1::StatusRequest(), timeout);
}

absl::StatusOr<v1::ListReply> Admin::List() const {
  absl::StatusOr<v1::ListReply> list =
      Call<v1::ListReply>("/kvtier.v1.Admin/List", v1::ListRequest());
  if (!absl::IsUnimplemented(list.status())) return list;
  return Error(
      Code::kUnimplemented,
      "the running daemon is too old to tell tenants apart; restart it to finish the upgrade");
}

absl::StatusOr<v1::CheckReply> Admin::Check(Duration timeout) const {
  return Call<v1::CheckReply>("/kvtier.v1.Admin/Check", v1::CheckRequest(), timeout);
}

absl::StatusOr<v1::FlushReply> Admin::Flush(Duration timeout) const {
  return Call<v1::FlushReply>("/kvtier.v1.Admin/Flush", v1::FlushRequest(), timeout);
}

absl::Status Admin::Settle() const {
  v1::FlushRequest request;
  request.set_queued_only(true);
  return Call<v1::FlushReply>("/kvtier.v1.Admin/Flush", request, kDiskTime).status();
}

absl::StatusOr<v1::DecisionsReply> Admin::Decisions(uint64_t most) const {
  v1::DecisionsRequest request;
  request.set_most(most);
  return Call<v1::DecisionsReply>("/kvtier.v1.Admin/Decisions", request);
}

absl::StatusOr<v1::Removal> Admin::Prune(const v1::PruneRequest& request) const {
  return Call<v1::Removal>("/kvtier.v1.Admin/Prune", request, kDiskTime);
}

absl::StatusOr<v1::PinReply> Admin::Pin(const v1::PinRequest& request) const {
  return Call<v1::PinReply>("/kvtier.v1.Admin/Pin", request, kDiskTime);
}

absl::StatusOr<v1::LimitsReply> Admin::SetLimits(const v1::SetLimitsRequest& request) const {
  return Call<v1::LimitsReply>("/kvtier.v1.Admin/SetLimits", request, kDiskTime);
}

absl::StatusOr<v1::Removal> Admin::Clear(const std::string& model,
                                         const std::optional<std::string>& tenant) const {
  v1::ClearRequest request;
  request.set_model(model);
  if (tenant) request.set_tenant(*tenant);
  return Call<v1::Removal>("/kvtier.v1.Admin/Clear", request, kDiskTime);
}

absl::StatusOr<v1::Removal> Admin::Invalidate(const std::string& model) const {
  v1::InvalidateRequest request;
  request.set_model(model);
  return Call<v1::Removal>("/kvtier.v1.Admin/Invalidate", request, kDiskTime);
}

absl::StatusOr<v1::ReloadStatus> Admin::Reload() const {
  return Call<v1::ReloadStatus>("/kvtier.v1.Admin/Reload", v1::ReloadRequest(), kDiskTime);
}

absl::Status Admin::SetClock(Duration time) const {
  v1::SetClockRequest request;
  request.set_seconds(Seconds(time));
  return Call<v1::SetClockReply>("/kvtier.v1.Admin/SetClock", request).status();
}

std::unique_ptr<client::Stream> Admin::Record(const std::string& model,
                                              client::Canceller& canceller) const {
  v1::RecordRequest request;
  request.set_model(model);
  std::unique_ptr<client::Stream> stream =
      channel_.Open("/kvtier.v1.Admin/Record", Time::max(), &canceller);
  stream->WriteLast(request);
  return stream;
}

const v1::TierStatus& TierIn(const v1::StatusReply& status, Tier tier) {
  for (const v1::TierStatus& found : status.tiers()) {
    if (found.name() == Name(tier)) return found;
  }
  return v1::TierStatus::default_instance();
}

}  // namespace kvtier
