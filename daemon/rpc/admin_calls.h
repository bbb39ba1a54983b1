// The handlers of the Admin service.
#pragma once

#include <string>

#include "daemon/rpc/calls.h"
#include "daemon/transfer/upkeep.h"
#include "kvtier/v1/admin.pb.h"

namespace kvtier::daemon {

// What status shows besides the driver's state.
struct DaemonFacts {
  Config config;
  Time started;
  std::string metrics_address;
  Remote* remote = nullptr;  // Null without a shared store.
};

absl::Status ServeStatus(Driver& driver, const DaemonFacts& facts, v1::StatusReply& reply);
void Describe(const Reloaded& reload, v1::ReloadStatus& out);
absl::Status ServeCheck(Driver& driver, v1::CheckReply& reply);
absl::Status ServeFlush(const Call& call, const v1::FlushRequest& request, v1::FlushReply& reply);

// list_call.cc
absl::Status ServeList(Driver& driver, v1::ListReply& reply);
void Describe(const MissCounts& misses, google::protobuf::RepeatedPtrField<v1::MissCount>& out);
void Describe(const TenantStatus& tenant, const Bindings& bindings, v1::TenantRow& out);

// upkeep_calls.cc
absl::Status Serve(const Call& call, Upkeep& upkeep, const v1::PruneRequest& request,
                   v1::Removal& reply);
absl::Status Serve(const Call& call, Upkeep& upkeep, const v1::ClearRequest& request,
                   v1::Removal& reply);
absl::Status Serve(const Call& call, Upkeep& upkeep, const v1::InvalidateRequest& request,
                   v1::Removal& reply);
absl::Status Serve(const Call& call, Upkeep& upkeep, const v1::PinRequest& request,
                   v1::PinReply& reply);
absl::Status Serve(const Call& call, Upkeep& upkeep, const v1::SetLimitsRequest& request,
                   v1::LimitsReply& reply);

// policy_calls.cc
absl::Status ServeDecisions(Driver& driver, const v1::DecisionsRequest& request,
                            v1::DecisionsReply& reply);
absl::Status ServeRecord(const Call& call, const v1::RecordRequest& request,
                         Writer<v1::RecordReply> write);
absl::Status ServeSetClock(Driver& driver, const DaemonFacts& facts,
                           const v1::SetClockRequest& request);

}  // namespace kvtier::daemon
