// Lookups, leases and views.
#include "base/errors.h"
#include "client/connection.h"
#include "proto/convert.h"

namespace kvtier {
namespace client {
namespace {

bool CloseView(const Session& session, uint64_t id, Time deadline) {
  v1::CloseViewRequest request;
  request.set_view(id);
  v1::CloseViewReply reply;
  return session.Call("/kvtier.v1.Cache/CloseView", request, reply, deadline).ok() && reply.held();
}

template <typename Request>
absl::Status LookUp(Connection& connection, const char* method, const Namespace& space,
                    KeySpan keys, const LookupOptions& options, Request& request, Proto& reply) {
  const Time deadline = DeadlineAfter(options.timeout);
  if (!options.request_id.empty()) connection.AwaitReleases(deadline);
  KVTIER_ASSIGN_OR_RETURN(const auto session, connection.Current(deadline));
  KVTIER_RETURN_IF_ERROR(session->Describe(space, keys, *request.mutable_chain(), deadline));
  request.set_have(options.have);
  return session->Call(method, request, reply, deadline);
}

}  // namespace

// A view's id means something only to the session that opened it.
struct ViewState {
  ~ViewState() {
    if (closed) return;
    lease->connection->Post(
        [opener = session, view = id] { CloseView(*opener, view, Clock::now() + kCleanUpTime); });
  }

  const std::shared_ptr<LeaseState> lease;
  const std::shared_ptr<Session> session;
  const std::shared_ptr<const std::byte> mapping;
  const uint64_t id;
  std::atomic<bool> closed = false;
};

}  // namespace client

ProbeResult Client::Probe(const Namespace& space, KeySpan keys, const LookupOptions& options) {
  v1::ProbeRequest request;
  v1::ProbeReply reply;
  const absl::Status status =
      client::LookUp(*connection_, "/kvtier.v1.Cache/Probe", space, keys, options, request, reply);
  return {status.ok() ? FromProto(reply.hit()) : Hit{options.have}, status,
          FromProto(reply.timings())};
}

Lease Client::Acquire(const Namespace& space, KeySpan keys, const LookupOptions& options) {
  v1::AcquireRequest request;
  request.set_request_id(options.request_id);
  const auto milliseconds =
      std::chrono::ceil<std::chrono::milliseconds>(options.lease_time).count();
  request.set_lease_milliseconds(std::clamp<int64_t>(milliseconds, 0, UINT32_MAX));
  v1::AcquireReply reply;
  absl::Status status = client::LookUp(*connection_, "/kvtier.v1.Cache/Acquire", space, keys,
                                       options, request, reply);
  if (!status.ok()) {
    Lease miss = Join({0, options.have, options.have});
    miss.status_ = std::move(status);
    return miss;
  }
  Lease lease = Join({reply.lease(), options.have, reply.hit().length()});
  if (lease.state_) lease.state_->acquired_here = true;
  lease.hit_ = FromProto(reply.hit());
  lease.declined_ = static_cast<Decline>(reply.declined());
  lease.timings_ = FromProto(reply.timings());
  return lease;
}

Lease Client::Join(const LeaseToken& token) {
  Lease lease;
  lease.token_ = token;
  lease.hit_.length = token.length;
  if (token.id != 0) lease.state_ = connection_->ShareLease(token.id);
  return lease;
}

bool Lease::Release() {
  if (!state_ || state_->released.exchange(true)) return false;
  const Time deadline = Clock::now() + client::kCleanUpTime;
  const auto session = state_->connection->Current(deadline);
  return session.ok() && (*session)->Release(state_->id, deadline);
}

View Client::OpenView(const Lease& lease, uint32_t first_position, Bytes max_size,
                      const TransferOptions& options) {
  return OpenViewOf(Tier::kRam, lease, first_position, max_size, options);
}

View Client::OpenGpuView(const Lease& lease, uint32_t first_position,
                         const TransferOptions& options) {
  return OpenViewOf(Tier::kGpu, lease, first_position, {}, options);
}

View Client::OpenViewOf(Tier tier, const Lease& lease, uint32_t first_position, Bytes max_size,
                        const TransferOptions& options) {
  View view;
  view.end_position_ = view.result_.valid_length = lease.token().have;
  const Time deadline = client::DeadlineAfter(options.timeout);
  const absl::Status status = [&]() -> absl::Status {
    KVTIER_RETURN_IF_ERROR(client::CheckIsHit(lease));
    KVTIER_ASSIGN_OR_RETURN(const auto session, connection_->Current(deadline));
    KVTIER_ASSIGN_OR_RETURN(const auto mapping, session->MapTier(tier, deadline));
    v1::ViewRequest request;
    request.set_lease(lease.token().id);
    request.set_shard(options.shard);
    request.set_first_position(first_position);
    request.set_max_bytes(max_size.count());
    request.set_gpu(tier == Tier::kGpu);
    v1::ViewReply reply;
    KVTIER_RETURN_IF_ERROR(session->Call("/kvtier.v1.Cache/View", request, reply, deadline));

    view.state_ = std::shared_ptr<client::ViewState>(
        new client::ViewState{lease.state_, session, mapping, reply.view()});
    view.end_position_ = reply.end_position();
    view.result_ = client::FromProto(reply.result());
    for (const v1::ViewedSegment& segment : reply.segments()) {
      View::Segment& added =
          view.segments_.emplace_back(View::Segment{segment.position(), segment.group()});
      for (const v1::Extent& extent : segment.extents())
        added.pieces.emplace_back(mapping.get() + extent.offset_bytes(), extent.size_bytes());
    }
    return absl::OkStatus();
  }();
  view.result_.status = status;
  return view;
}

bool View::Close(Duration timeout) {
  if (!state_ || state_->closed.exchange(true)) return false;
  return client::CloseView(*state_->session, state_->id, client::DeadlineAfter(timeout));
}

}  // namespace kvtier
