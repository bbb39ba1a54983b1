// Report: what only the worker knows.
#include "base/errors.h"
#include "base/limits.h"
#include "daemon/rpc/calls.h"

namespace kvtier::daemon {
namespace {

absl::StatusOr<Duration> TimeOf(std::string_view field, double seconds) {
  // Written so that NaN fails too.
  if (!(seconds >= 0 && seconds <= Seconds(kMaxReportedTime))) {
    return Invalid("{} is {}; it must be 0 to {} seconds", field, seconds,
                   Seconds(kMaxReportedTime));
  }
  return FromSeconds(seconds);
}

absl::StatusOr<Tokens> TokensOf(std::string_view field, uint64_t count) {
  if (Tokens(count) <= kMaxReportedTokens) return Tokens(count);
  return Invalid("{} is {}; the limit is {}", field, count, kMaxReportedTokens.count());
}

absl::StatusOr<RequestReport> ReportOf(const v1::ReportRequest& request) {
  RequestReport report;
#define KVTIER_TIME(target, field)                                           \
  if (request.has_##field()) {                                               \
    KVTIER_ASSIGN_OR_RETURN(report.target, TimeOf(#field, request.field())); \
  }
  KVTIER_TIME(ttft, ttft_seconds)
  KVTIER_TIME(tpot, tpot_seconds)
  KVTIER_TIME(prefill_time, prefill_seconds)
  KVTIER_TIME(export_time, export_seconds)
  KVTIER_TIME(import_time, import_seconds)
#undef KVTIER_TIME
  KVTIER_ASSIGN_OR_RETURN(report.output_tokens, TokensOf("output_tokens", request.output_tokens()));
  KVTIER_ASSIGN_OR_RETURN(report.prefill_tokens,
                          TokensOf("prefill_tokens", request.prefill_tokens()));
  KVTIER_ASSIGN_OR_RETURN(report.prefill_start,
                          TokensOf("prefill_start_tokens", request.prefill_start_tokens()));
  if (!v1::Hint_IsValid(request.hint()))
    return Invalid("hint is {}, which this daemon does not know", static_cast<int>(request.hint()));
  report.hint = static_cast<Hint>(request.hint());
  report.last_key = request.last_key();
  if (report.hint != Hint::kNone && (report.last_key.empty() || request.namespace_id().empty()))
    return Invalid("a hint needs namespace_id and last_key, to say which conversation it is about");
  if (static_cast<size_t>(request.decode_event_seconds_size()) > kMaxDecodeEventsPerReport) {
    return Invalid("decode_event_seconds has {} entries; the limit is {}, so send several reports",
                   request.decode_event_seconds_size(), kMaxDecodeEventsPerReport);
  }
  for (const double seconds : request.decode_event_seconds()) {
    KVTIER_ASSIGN_OR_RETURN(report.decode_events.emplace_back(),
                            TimeOf("an entry of decode_event_seconds", seconds));
  }
  return report;
}

}  // namespace

absl::Status Serve(Driver& driver, const v1::ReportRequest& request, v1::ReportReply& /*reply*/) {
  KVTIER_ASSIGN_OR_RETURN(const auto worker, driver.FindWorker(request.worker_token()));
  KVTIER_ASSIGN_OR_RETURN(const RequestReport report, ReportOf(request));
  if (!request.namespace_id().empty()) {
    KVTIER_ASSIGN_OR_RETURN(const Digest space, NamespaceIdOf(request.namespace_id()));
    KVTIER_RETURN_IF_ERROR(driver.RunFor(
        *worker, [&](Cache& cache) { return cache.Report(worker->id, space, report); }));
  }
  driver.meter().RecordReport(report);
  return absl::OkStatus();
}

}  // namespace kvtier::daemon
