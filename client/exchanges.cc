#include "client/exchanges.h"

#include "proto/convert.h"

namespace kvtier::client {
namespace {

// Only the daemon gives these codes, and only for a load that it never started.
bool WasRefused(const absl::Status& status) {
  return absl::IsInvalidArgument(status) || absl::IsOutOfRange(status) ||
         absl::IsNotFound(status) || absl::IsUnauthenticated(status) ||
         absl::IsPermissionDenied(status);
}

}  // namespace

void Describe(const std::vector<Placement>& placements,
              google::protobuf::RepeatedPtrField<v1::Placement>& out) {
  for (const Placement& placement : placements) {
    v1::Placement& added = *out.Add();
    added.set_position(placement.position);
    added.set_group(placement.group);
    added.set_region(placement.region->id);
    ToProto(placement.footprint, added);
  }
}

LoadEnd ExchangeLoad(Session& session, v1::LoadRequest request, Time deadline, Canceller& canceller,
                     const std::function<void(const v1::LoadReply&)>& note) {
  request.set_worker_token(session.token());
  request.set_transfer_id(session.NextTransferId());
  const std::unique_ptr<Stream> stream =
      session.channel().Open("/kvtier.v1.Cache/Load", deadline, &canceller);
  stream->WriteLast(request);
  v1::LoadReply reply;
  while (stream->Read(reply) && !reply.has_result()) {
    if (note) note(reply);
  }
  const absl::Status status = stream->Finish();
  if (reply.has_result()) return {FromProto(reply.result())};
  return {status.ok() ? NoResult() : status, WasRefused(status) ? 0 : request.transfer_id()};
}

absl::StatusOr<PublishResult> ExchangePublish(const Session& session, v1::PublishBegin begin,
                                              Time deadline, Canceller& abandoner) {
  const size_t segments = begin.placements_size();
  v1::PublishRequest request;
  begin.set_worker_token(session.token());
  *request.mutable_begin() = std::move(begin);
  const std::unique_ptr<Stream> stream =
      session.channel().Open("/kvtier.v1.Cache/Publish", deadline, &abandoner);
  stream->Write(request);
  request.mutable_confirm();
  v1::PublishReply reply;
  while (stream->Read(reply) && !reply.has_result()) {
    // The copy ended before `staged` was sent, so if the source is held now, it was held
    // throughout.
    if (reply.has_staged() && !abandoner.cancelled()) stream->Write(request);
  }
  const absl::Status status = stream->Finish();
  if (static_cast<size_t>(reply.result().outcomes_size()) == segments)
    return FromProto(reply.result());
  return status.ok() ? NoResult() : status;
}

std::optional<Outcome> Merge(const PublishResult& part, std::span<const size_t> indices,
                             PublishResult& all) {
  all.timings.Add(part.timings);
  all.dropped_segments += part.dropped_segments;
  for (size_t i = 0; i < indices.size(); ++i) all.outcomes[indices[i]] = part.outcomes[i];
  for (const Outcome gap : {Outcome::kNoRoom, Outcome::kAbandoned, Outcome::kDeclined}) {
    if (part.Count(gap) > 0) return gap;
  }
  return std::nullopt;
}

}  // namespace kvtier::client
