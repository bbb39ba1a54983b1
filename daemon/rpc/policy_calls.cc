// The Admin calls that show what the policy does, and on what traffic.
#include "absl/cleanup/cleanup.h"
#include "base/errors.h"
#include "daemon/rpc/admin_calls.h"

namespace kvtier::daemon {
namespace {

constexpr std::chrono::milliseconds kRecordInterval{20};
constexpr std::chrono::hours kLatestClock{24 * 365 * 100};

void Describe(const Decision& decision, Time now, v1::Decision& out) {
  out.set_seconds_ago(Seconds(now - decision.time));
  out.set_action(std::string(Name(decision.action)));
  out.set_tier(std::string(Name(decision.tier)));
  out.set_reason(std::string(Name(decision.reason)));
  out.set_model(decision.model);
  out.set_segments(decision.segments);
  out.set_bytes(decision.bytes.count());
  const Terms& terms = decision.terms;
  if (terms.reuse_probability) out.set_reuse_probability(*terms.reuse_probability);
  if (terms.prefill_seconds) out.set_prefill_seconds(*terms.prefill_seconds);
  if (terms.restore_seconds) out.set_restore_seconds(*terms.restore_seconds);
  if (terms.queue_seconds) out.set_queue_seconds(*terms.queue_seconds);
  if (terms.score) out.set_score(*terms.score);
  if (terms.threshold) out.set_threshold(*terms.threshold);
}

v1::RecordReply ReplyFor(const Recorder::Batch& batch) {
  v1::RecordReply reply;
  reply.set_tokens_per_segment(batch.tokens_per_segment.count());
  reply.set_left_out(batch.left_out);
  for (const Recorder::Request& request : batch.requests) {
    v1::RecordedRequest& added = *reply.add_requests();
    added.set_seconds(Seconds(request.time));
    added.mutable_ids()->Add(request.ids.begin(), request.ids.end());
    added.set_input_tokens(request.input.count());
    added.set_namespace_number(request.space);
    added.set_position_bytes(request.position.bytes.count());
    if (!request.prefill) continue;
    added.set_prefill_seconds(request.prefill->per_token);
    added.set_prefill_seconds_at_32k(request.prefill->SecondsFor(Tokens(32768), Tokens(1)));
  }
  return reply;
}

}  // namespace

absl::Status ServeDecisions(Driver& driver, const v1::DecisionsRequest& request,
                            v1::DecisionsReply& reply) {
  std::deque<Decision> decisions;
  driver.Run([&](Cache& cache) { decisions = cache.decisions().entries(); });
  while (request.most() > 0 && decisions.size() > request.most()) decisions.pop_front();
  const Time now = Clock::now();
  for (const Decision& decision : decisions) Describe(decision, now, *reply.add_decisions());
  return absl::OkStatus();
}

absl::Status ServeRecord(const Call& call, const v1::RecordRequest& request,
                         Writer<v1::RecordReply> write) {
  Recorder& recorder = call.driver.recorder();
  KVTIER_RETURN_IF_ERROR(recorder.Start(request.model(), Clock::now()));
  const absl::Cleanup stop = [&] { recorder.Stop(); };
  uint64_t left_out = 0;
  for (bool open = write({}); open && !call.is_cancelled();) {
    std::this_thread::sleep_for(kRecordInterval);
    const Recorder::Batch batch = recorder.Take();
    if (std::exchange(left_out, batch.left_out) < batch.left_out || !batch.requests.empty())
      open = write(ReplyFor(batch));
    KVTIER_RETURN_IF_ERROR(batch.end);
  }
  return absl::CancelledError("the call was cancelled");
}

absl::Status ServeSetClock(Driver& driver, const DaemonFacts& facts,
                           const v1::SetClockRequest& request) {
  if (!facts.config.policy.fixed_costs)
    return absl::FailedPreconditionError("the daemon runs without --reproducible");
  if (!(request.seconds() >= 0 && request.seconds() <= Seconds(kLatestClock)))
    return Invalid("seconds is {}; it must be 0 to {}", request.seconds(), Seconds(kLatestClock));
  driver.Run([&](Cache& cache) { cache.SetPolicyClock(Time(FromSeconds(request.seconds()))); });
  return absl::OkStatus();
}

}  // namespace kvtier::daemon
