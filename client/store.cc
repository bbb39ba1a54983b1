// Synchronous publishes from private memory.
#include "base/limits.h"
#include "client/connection.h"
#include "client/exchanges.h"
#include "client/segment_bytes.h"
#include "storage/copy/host_copy.h"

namespace kvtier {
namespace client {
namespace {

// Checked before the first batch is sent, so that a bad call stores nothing.
absl::Status CheckSources(const Session& session, const Namespace& space, KeySpan keys,
                          std::span<const Source> sources) {
  if (!space) return Invalid("the namespace is null; get it from Client::Open");
  for (size_t i = 0; i < sources.size(); ++i) {
    const Source& source = sources[i];
    if (source.bytes.empty()) return Invalid("sources[{}]: the payload is empty", i);
    if (source.bytes.size() > session.limits().max_segment_bytes()) {
      return Invalid(
          "sources[{}]: the segment of {} bytes is larger than the {} that the RAM tier takes; use "
          "fewer tokens per segment or raise --ram",
          i, source.bytes.size(), session.limits().max_segment_bytes());
    }
    if (source.position >= keys.size())
      return Invalid("sources[{}]: position is {}, but the chain has {} keys", i, source.position,
                     keys.size());
    if (source.group >= space->spec.shape.groups.size()) {
      return Invalid("sources[{}]: group is {}, but the namespace has {} groups", i, source.group,
                     space->spec.shape.groups.size());
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<PublishResult> StoreThroughStaging(Client& client, Staging& staging,
                                                  const Namespace& space, KeySpan keys,
                                                  std::span<const Source> sources,
                                                  const TransferOptions& options, Time deadline) {
  const std::vector<size_t> order = ByPosition(sources);
  PublishResult all{std::vector(sources.size(), Outcome::kAbandoned)};
  for (std::span<const size_t> rest = order; !rest.empty();) {
    KVTIER_ASSIGN_OR_RETURN(StagedBatch batch, NextBatch(staging, sources, rest));
    for (size_t i = 0; i < batch.indices.size(); ++i) {
      const std::span<const std::byte> bytes = sources[batch.indices[i]].bytes;
      HostCopier(Bytes(bytes.size())).Copy(batch.at(i), bytes.data(), Bytes(bytes.size()));
    }
    const PublishResult part =
        client.Publish(space, keys, batch.placements, Until(options, deadline)).Wait();
    staging.GiveBack(std::move(batch.area));
    KVTIER_RETURN_IF_ERROR(part.status);
    if (const std::optional<Outcome> gap = Merge(part, batch.indices, all)) {
      for (const size_t index : std::exchange(rest, {})) all.outcomes[index] = *gap;
    }
  }
  return all;
}

// Stops early if the daemon has ended the call, as it does when it needs no more bytes.
void SendBytes(Stream& stream, v1::WriteRequest& request, std::span<const Source> sources,
               const std::vector<size_t>& order) {
  for (const size_t index : order) {
    for (std::span<const std::byte> rest = sources[index].bytes; !rest.empty();) {
      if (request.data().size() == kInlineChunkBytes.count()) {
        if (!stream.Write(request)) return;
        request.Clear();
      }
      const size_t size = std::min(rest.size(), kInlineChunkBytes.count() - request.data().size());
      request.mutable_data()->append(reinterpret_cast<const char*>(rest.data()), size);
      rest = rest.subspan(size);
    }
  }
  stream.WriteLast(request);
}

absl::StatusOr<PublishResult> WriteInline(Session& session, const Namespace& space, KeySpan keys,
                                          std::span<const Source> sources, uint32_t shard,
                                          Time deadline) {
  const std::vector<size_t> order = ByPosition(sources);
  v1::WriteRequest request;
  v1::WriteBegin& begin = *request.mutable_begin();
  KVTIER_RETURN_IF_ERROR(session.Describe(space, keys, *begin.mutable_chain(), deadline));
  begin.set_worker_token(session.token());
  begin.set_shard(shard);
  for (const size_t index : order) {
    v1::InlineSegment& segment = *begin.add_segments();
    segment.set_position(sources[index].position);
    segment.set_group(sources[index].group);
    segment.set_size_bytes(sources[index].bytes.size());
  }
  const std::unique_ptr<Stream> stream = session.channel().Open("/kvtier.v1.Cache/Write", deadline);
  SendBytes(*stream, request, sources, order);
  v1::PublishResult reply;
  stream->Read(reply);
  KVTIER_RETURN_IF_ERROR(stream->Finish());
  PublishResult result = FromProto(reply);
  if (result.outcomes.size() != order.size()) return NoResult();
  const std::vector<Outcome> by_position = result.outcomes;
  for (size_t i = 0; i < order.size(); ++i) result.outcomes[order[i]] = by_position[i];
  return result;
}

PublishResult WithSession(Connection& connection, const Namespace& space, KeySpan keys,
                          std::span<const Source> sources, Duration timeout,
                          absl::FunctionRef<absl::StatusOr<PublishResult>(Session&, Time)> store) {
  if (sources.empty()) return {};
  const Time deadline = DeadlineAfter(timeout);
  const auto session = connection.Current(deadline);
  const absl::Status ready =
      session.ok() ? CheckSources(**session, space, keys, sources) : session.status();
  const absl::StatusOr<PublishResult> result = ready.ok() ? store(**session, deadline) : ready;
  return result.ok() ? *result : FailedPublish(sources.size(), result.status());
}

}  // namespace
}  // namespace client

PublishResult Client::Store(const Namespace& space, KeySpan keys, std::span<const Source> sources,
                            const TransferOptions& options) {
  return client::WithSession(*connection_, space, keys, sources, options.timeout,
                             [&](client::Session&, Time deadline) {
                               return client::StoreThroughStaging(*this, *staging_, space, keys,
                                                                  sources, options, deadline);
                             });
}

PublishResult Client::Write(const Namespace& space, KeySpan keys, std::span<const Source> sources,
                            const TransferOptions& options) {
  return client::WithSession(*connection_, space, keys, sources, options.timeout,
                             [&](client::Session& session, Time deadline) {
                               return client::WriteInline(session, space, keys, sources,
                                                          options.shard, deadline);
                             });
}

}  // namespace kvtier
