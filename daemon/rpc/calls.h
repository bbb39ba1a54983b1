// The handlers of the Cache service. Each validates a request, calls the cache core and translates
// the answer. Handlers see gRPC only through Call, so their files need no gRPC headers.
#pragma once

#include <functional>

#include "daemon/remote/remote.h"
#include "daemon/transfer/driver.h"
#include "kvtier/v1/cache.pb.h"

namespace kvtier::daemon {

struct Call {
  Driver& driver;
  Time deadline;  // Time::max() if there is none.
  std::function<bool()> is_cancelled;
  // Breaks the stream, so that a blocked read or write returns.
  std::function<void()> interrupt;
  std::function<std::optional<Peer>()> peer;
  Remote* remote = nullptr;  // Null without a shared store.
};

// Each returns false once the stream has ended or broken.
template <typename Message>
using Reader = absl::FunctionRef<bool(Message&)>;
template <typename Message>
using Writer = absl::FunctionRef<bool(const Message&)>;

// worker_calls.cc and region_calls.cc
absl::Status ServeAttach(const Call& call, bool arena_view, Reader<v1::AttachRequest> read,
                         Writer<v1::AttachReply> write);
absl::Status Serve(Driver& driver, const v1::OpenNamespaceRequest& request,
                   v1::OpenNamespaceReply& reply);
absl::Status Serve(Driver& driver, const v1::CloseNamespaceRequest& request,
                   v1::CloseNamespaceReply& reply);
absl::Status Serve(Driver& driver, const v1::RegisterRequest& request, v1::RegisterReply& reply);
absl::Status Serve(Driver& driver, const v1::UnregisterRequest& request,
                   v1::UnregisterReply& reply);
absl::Status Serve(Driver& driver, const v1::ProbeRequest& request, v1::ProbeReply& reply);
absl::Status ServeAcquire(const Call& rpc, const v1::AcquireRequest& request,
                          v1::AcquireReply& reply);
absl::Status Serve(Driver& driver, const v1::ReleaseRequest& request, v1::ReleaseReply& reply);
absl::Status Serve(Driver& driver, const v1::CancelRequest& request, v1::CancelReply& reply);

// report_call.cc
absl::Status Serve(Driver& driver, const v1::ReportRequest& request, v1::ReportReply& reply);

// restore_calls.cc. A stream's last message is left in `last`, to be sent along with the status.
absl::Status ServeLoad(const Call& call, const v1::LoadRequest& request,
                       Writer<v1::LoadReply> write, v1::LoadReply& last);
absl::Status ServeView(const Call& call, bool arena_view, const v1::ViewRequest& request,
                       v1::ViewReply& reply);
absl::Status Serve(Driver& driver, const v1::CloseViewRequest& request, v1::CloseViewReply& reply);
absl::Status ServeRead(const Call& call, const v1::ReadRequest& request,
                       Writer<v1::ReadReply> write, v1::ReadReply& last);

// publish_calls.cc
absl::Status ServePublish(const Call& call, Reader<v1::PublishRequest> read,
                          Writer<v1::PublishReply> write, v1::PublishReply& last);
absl::Status ServeWrite(const Call& call, Reader<v1::WriteRequest> read, v1::PublishResult& reply);

// watch_call.cc
absl::Status ServeWatch(const Call& call, const v1::WatchRequest& request,
                        Writer<v1::WatchReply> write);

// ---- Shared by the handlers, in calls.cc ----

// Driver::FindWorker, after Driver::CheckCaller. The latter has been done for a handler that takes
// no Call.
absl::StatusOr<std::shared_ptr<Worker>> WorkerOf(const Call& call, std::string_view token);

// The errors for requests that need a feature which is off or unsupported.
absl::Status ArenaViewIsOff();
absl::Status GpuPoolIsNotShared();
absl::Status EventsAreRefused();

absl::StatusOr<Digest> NamespaceIdOf(const std::string& id);
// The result points into `chain`, which must outlive it.
absl::StatusOr<ChainRef> ChainOf(const v1::Chain& chain);

// The total size. An oversized segment counts as kMaxSegmentBytes; the core refuses it later.
Bytes SizeOf(const std::vector<SegmentRef>& segments);

struct ResolvedPlacements {
  std::vector<SegmentRef> segments;
  std::vector<Placement> placements;
};

// Checks that each placement lies within one of the worker's regions.
absl::StatusOr<ResolvedPlacements> Resolve(
    const Worker& worker, const google::protobuf::RepeatedPtrField<v1::Placement>& placements);

// Waits until the worker's GPU work has raised `flag` (see gpu/flags.h), and calls `meanwhile`
// every few milliseconds. The wait is on this thread, not on a CUDA stream, where a flag that a
// stalled or dead worker never raises would hold up every other worker's copies.
absl::Status AwaitFlag(const Call& call, const Worker& worker, const ResolvedPlacements& resolved,
                       const v1::Flag& flag, absl::FunctionRef<void()> meanwhile);

// Waits for the transfer's next message. Fails if the call is cancelled or its deadline passes.
absl::StatusOr<Transfer::Message> Await(const Call& call, Transfer& transfer);

}  // namespace kvtier::daemon
