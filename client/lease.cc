// Lookups, leases and views.
#include <thread>

#include "base/errors.h"
#include "client/connection.h"
#include "client/segment_bytes.h"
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

// A view fails for lack of room while other views fill the RAM tier. The daemon does not wait for
// those, since it cannot know that they will close. So the client tries again, for half its time.
absl::StatusOr<v1::ViewReply> AskForView(const Session& session, v1::ViewRequest& request,
                                         Time deadline) {
  constexpr Duration kLongestPause = std::chrono::milliseconds(50);
  const Time retry_until = Clock::now() + (deadline - Clock::now()) / 2;
  for (Duration pause = std::chrono::milliseconds(2);; pause = std::min(2 * pause, kLongestPause)) {
    v1::ViewReply reply;
    KVTIER_RETURN_IF_ERROR(session.Call("/kvtier.v1.Cache/View", request, reply, deadline));
    if (reply.result().shortfall() != v1::SHORTFALL_NO_ROOM || Clock::now() >= retry_until)
      return reply;
    CloseView(session, reply.view(), deadline);
    std::this_thread::sleep_until(std::min(Clock::now() + pause, retry_until));
  }
}

template <typename Request>
absl::Status LookUp(Connection& connection, const char* method, const Namespace& space,
                    KeySpan keys, const LookupOptions& options, Request& request, Proto& reply) {
  const Time deadline = DeadlineAfter(options.timeout);
  if (!options.request_id.empty()) connection.AwaitReleases(deadline);
  KVTIER_ASSIGN_OR_RETURN(const auto session, connection.Current(deadline));
  KVTIER_RETURN_IF_ERROR(session->Describe(space, keys, *request.mutable_chain(), deadline));
  request.set_have(options.have);
  for (const std::string& device : options.devices) request.add_devices(device);
  return session->Call(method, request, reply, deadline);
}

}  // namespace

// A view's id means something only to the session that opened it. A view of a copy has none.
struct ViewState {
  ~ViewState() {
    if (closed || id == 0) return;
    connection->Post(
        [opener = session, view = id] { CloseView(*opener, view, Clock::now() + kCleanUpTime); });
  }

  const std::shared_ptr<Connection> connection;
  const std::shared_ptr<LeaseState> lease;  // Keeps the lease from being released.
  const std::shared_ptr<Session> session;
  std::shared_ptr<const std::byte> bytes;  // What the extents count from.
  const uint64_t id;
  std::atomic<bool> closed = false;
};

namespace {

// Without --arena-view: loads the segments that `plan` lists into staging, and leaves out of `plan`
// those that did not arrive.
absl::StatusOr<std::shared_ptr<const std::byte>> LoadCopy(Client& client,
                                                          const std::shared_ptr<Staging>& staging,
                                                          const Lease& lease,
                                                          const TransferOptions& options,
                                                          v1::ViewReply& plan, LoadResult& result) {
  std::vector<Placement> placements;
  Bytes total;
  for (const v1::ViewedSegment& segment : plan.segments()) {
    const Bytes size(segment.extents(0).size_bytes());
    placements.push_back(
        {segment.position(), segment.group(), nullptr, {.ranges = {{0, total, size}}}});
    total += size;
  }
  KVTIER_ASSIGN_OR_RETURN(const Staging::Area area, staging->Take(total));
  for (Placement& placement : placements) placement.region = area.region;
  const LoadResult loaded = client.Load(lease, std::move(placements), options).Wait();
  KVTIER_RETURN_IF_ERROR(loaded.status);
  result = loaded;
  while (!plan.segments().empty() && plan.segments().rbegin()->position() >= result.valid_length)
    plan.mutable_segments()->RemoveLast();
  return std::shared_ptr<const std::byte>(area.memory.bytes().data(),
                                          [staging, area, total](const std::byte*) {
                                            if (total <= kStagingBatch) staging->GiveBack(area);
                                          });
}

}  // namespace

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
  request.set_tail_tokens(std::min<uint64_t>(options.tail.count(), UINT32_MAX));
  v1::AcquireReply reply;
  absl::Status status = client::LookUp(*connection_, "/kvtier.v1.Cache/Acquire", space, keys,
                                       options, request, reply);
  if (!status.ok()) {
    Lease miss = Join({0, options.have, options.have});
    miss.status_ = std::move(status);
    return miss;
  }
  Lease lease = Join({reply.lease(), options.have, reply.hit().length()});
  if (reply.lease() != 0) lease.state_ = connection_->ShareLease(reply.lease());
  lease.hit_ = FromProto(reply.hit());
  lease.declined_ = static_cast<Decline>(reply.declined());
  lease.miss_ = FromProto(reply.miss());
  lease.timings_ = FromProto(reply.timings());
  return lease;
}

Lease Client::Join(const LeaseToken& token) {
  Lease lease;
  lease.token_ = token;
  lease.hit_.length = token.length;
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
    const bool copies = tier == Tier::kRam && !session->has_arena_view();
    v1::ViewRequest request;
    request.set_lease(lease.token().id);
    request.set_shard(options.shard);
    request.set_first_position(first_position);
    request.set_max_bytes(max_size.count());
    request.set_gpu(tier == Tier::kGpu);
    request.set_sizes_only(copies);
    KVTIER_ASSIGN_OR_RETURN(v1::ViewReply reply, client::AskForView(*session, request, deadline));

    const std::shared_ptr<client::ViewState> state(
        new client::ViewState{connection_, lease.state_, session, nullptr, reply.view()});
    LoadResult result = client::FromProto(reply.result());
    KVTIER_ASSIGN_OR_RETURN(
        state->bytes, copies               ? client::LoadCopy(*this, staging_, lease,
                                                              client::Until(options, deadline), reply, result)
                      : tier == Tier::kGpu ? session->MapGpuPool(reply.gpu_pool(), deadline)
                                           : session->MapArena(deadline));
    view.state_ = state;
    view.end_position_ = result.valid_length;
    view.result_ = std::move(result);
    for (const v1::ViewedSegment& segment : reply.segments()) {
      View::Segment& added =
          view.segments_.emplace_back(View::Segment{segment.position(), segment.group()});
      for (const v1::Extent& extent : segment.extents())
        added.pieces.emplace_back(state->bytes.get() + extent.offset_bytes(), extent.size_bytes());
    }
    return absl::OkStatus();
  }();
  view.result_.status = status;
  return view;
}

bool View::Close(Duration timeout) {
  if (!state_ || state_->closed.exchange(true)) return false;
  if (state_->id == 0) return !state_->lease || !state_->lease->released;
  return client::CloseView(*state_->session, state_->id, client::DeadlineAfter(timeout));
}

}  // namespace kvtier
