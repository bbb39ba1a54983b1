#include "kvtier/client.h"

#include <unistd.h>

#include <ctime>
#include <thread>

#include "base/errors.h"
#include "base/runtime_dir.h"
#include "client/connection.h"
#include "client/staging.h"

namespace kvtier {
namespace {

constexpr std::chrono::microseconds kStagedTransferPoll{200};

ClientOptions WithDefaults(ClientOptions options) {
  if (options.runtime_dir.empty()) options.runtime_dir = DefaultRuntimeDir();
  if (options.worker_name.empty())
    options.worker_name = fmt::format("{}[{}]", program_invocation_short_name, getpid());
  return options;
}

bool IsRefusal(const absl::Status& status) {
  return absl::IsInvalidArgument(status) || absl::IsOutOfRange(status) ||
         absl::IsResourceExhausted(status) || absl::IsFailedPrecondition(status);
}

}  // namespace

Client::Client(const ClientOptions& options)
    : connection_(std::make_shared<client::Connection>(WithDefaults(options))),
      staging_(std::make_shared<client::Staging>(connection_)) {}

Client::~Client() { connection_->Close(); }

absl::Status Client::CheckDaemon(Duration timeout) {
  return connection_->Current(client::DeadlineAfter(timeout)).status();
}

absl::StatusOr<Namespace> Client::Open(const NamespaceSpec& spec, Duration timeout) {
  KVTIER_RETURN_IF_ERROR(Validate(spec));
  const Namespace space(new client::NamespaceState{connection_, RandomId(), spec, DigestOf(spec)});
  // The daemon is told now if it is there, so that the first request is fast.
  const Time deadline = client::DeadlineAfter(timeout);
  const time_t asked = std::time(nullptr);
  const auto session = connection_->Current(deadline);
  // An invalidation raises the generation to the Unix time. So one that comes before the daemon
  // first answers still refuses this worker, whose weights are older.
  if (!session.ok() || !(*session)->Open(*space, deadline).ok()) space->generation = asked - 1;
  connection_->Remember(space);
  return space;
}

absl::StatusOr<Region> Client::Register(const std::vector<Buffer>& buffers, const Layout& layout,
                                        Duration timeout) {
  KVTIER_ASSIGN_OR_RETURN(const Region region, client::NewRegion(connection_, buffers, layout));
  const Time deadline = client::DeadlineAfter(timeout);
  if (const auto session = connection_->Current(deadline); session.ok()) {
    if (absl::Status status = (*session)->Register(*region, deadline).status(); IsRefusal(status))
      return status;
  }
  connection_->Remember(region);
  return region;
}

absl::Status Client::Report(const RequestReport& report, Duration timeout) {
  return Report(nullptr, report, timeout);
}

absl::Status Client::Report(const Namespace& space, const RequestReport& report, Duration timeout) {
  const Time deadline = client::DeadlineAfter(timeout);
  KVTIER_ASSIGN_OR_RETURN(const auto session, connection_->Current(deadline));
  v1::ReportRequest request;
  if (v1::Chain opened; space) {
    KVTIER_RETURN_IF_ERROR(session->Describe(space, {}, opened, deadline));
    request.set_namespace_id(opened.namespace_id());
  }
  if (report.ttft) request.set_ttft_seconds(Seconds(*report.ttft));
  if (report.tpot) request.set_tpot_seconds(Seconds(*report.tpot));
  if (report.prefill_time) request.set_prefill_seconds(Seconds(*report.prefill_time));
  if (report.export_time) request.set_export_seconds(Seconds(*report.export_time));
  if (report.import_time) request.set_import_seconds(Seconds(*report.import_time));
  for (const Duration event : report.decode_events)
    request.add_decode_event_seconds(Seconds(event));
  request.set_output_tokens(report.output_tokens.count());
  request.set_prefill_tokens(report.prefill_tokens.count());
  request.set_prefill_start_tokens(report.prefill_start.count());
  request.set_last_key(report.last_key);
  request.set_hint(static_cast<v1::Hint>(report.hint));
  v1::ReportReply reply;
  return session->Call("/kvtier.v1.Cache/Report", request, reply, deadline);
}

absl::Status Client::Unregister(const Region& region, Duration timeout) {
  if (!region) return Invalid("the region is null; get it from Client::Register");
  region->unregistered = true;
  const Time deadline = client::DeadlineAfter(timeout);
  for (; region->staged_placements > 0; std::this_thread::sleep_for(kStagedTransferPoll)) {
    if (Clock::now() >= deadline) {
      return absl::FailedPreconditionError(
          "region is still in use by a transfer; end that and call Unregister again");
    }
  }
  const auto session = connection_->Current(deadline);
  if (session.ok()) KVTIER_RETURN_IF_ERROR((*session)->Unregister(region->id, deadline));
  region->unmapped = true;
  return absl::OkStatus();
}

}  // namespace kvtier
