// List: who uses the cache.
#include <fmt/format.h>

#include <set>

#include "base/limits.h"
#include "daemon/rpc/admin_calls.h"

namespace kvtier::daemon {
namespace {

constexpr size_t kMostNamesOfAWorker = 16;

void DescribeQuota(const TierQuota& quota, v1::TierQuota& out) {
  out.set_reserve_bytes(quota.reserve.count());
  if (quota.limit) out.set_limit_bytes(quota.limit->count());
}

void DescribeNamespace(const NamespaceStatus& space, v1::NamespaceRow& out) {
  out.set_id(fmt::format("{:02x}", fmt::join(space.id.begin(), space.id.begin() + 4, "")));
  out.set_tenant(space.tenant);
  out.set_model(space.model);
  out.set_tokens_per_segment(space.shape.tokens_per_segment.count());
  out.set_shards(space.shape.shards());
  out.set_gpu_bytes(space.used[Tier::kGpu].count());
  out.set_ram_bytes(space.used[Tier::kRam].count());
  out.set_ssd_bytes(space.used[Tier::kSsd].count());
  out.set_requests(space.traffic.requests);
  out.set_requested_tokens(space.traffic.requested_tokens.count());
  out.set_hit_tokens(space.traffic.hit_tokens.count());
  out.set_saved_prefill_seconds(space.traffic.saved_seconds);
  if (space.since_last_use) out.set_last_use_seconds_ago(Seconds(*space.since_last_use));
  Describe(space.traffic.misses, *out.mutable_misses());
  for (const std::string& field : space.differing_fields) out.add_differing_fields(field);
  out.set_workers(space.workers);
}

void DescribeWorker(Driver& driver, const Worker& worker, v1::WorkerRow& out) {
  out.set_name(worker.name);
  if (worker.peer) {
    out.set_pid(worker.peer->pid);
    out.set_uid(worker.peer->user);
  }
  std::set<std::string> devices;
  std::set<std::string> tenants;
  std::set<std::string> models;
  for (const auto& [device, path, reason] : worker.regions.Paths()) devices.insert(device);
  driver.Run([&](Cache& cache) {
    for (const NamespaceRecord* record : cache.OpenedBy(worker.id)) {
      if (tenants.size() < kMostNamesOfAWorker &&
          record->tenant.value_or("").size() <= kMaxNameBytes)
        tenants.insert(record->tenant.value_or(""));
      if (models.size() < kMostNamesOfAWorker) models.insert(record->model);
    }
  });
  out.mutable_devices()->Assign(devices.begin(), devices.end());
  out.mutable_tenants()->Assign(tenants.begin(), tenants.end());
  out.mutable_models()->Assign(models.begin(), models.end());
}

}  // namespace

void Describe(const MissCounts& misses, google::protobuf::RepeatedPtrField<v1::MissCount>& out) {
  for (size_t index = 1; index < kMissReasonCount; ++index) {
    const auto reason = static_cast<MissReason>(index);
    if (misses[reason] == 0) continue;
    v1::MissCount& added = *out.Add();
    added.set_reason(std::string(Name(reason)));
    added.set_requests(misses[reason]);
  }
}

void Describe(const TenantStatus& tenant, const Bindings& bindings, v1::TenantRow& out) {
  out.set_name(tenant.name);
  out.set_configured(tenant.configured);
  out.set_active(tenant.active);
  out.set_weight(tenant.quota.weight);
  DescribeQuota(tenant.quota.ram, *out.mutable_ram());
  DescribeQuota(tenant.quota.ssd, *out.mutable_ssd());
  out.set_bound(bindings.IsBound(tenant.name));
}

absl::Status ServeList(Driver& driver, v1::ListReply& reply) {
  std::vector<TenantStatus> tenants;
  std::vector<NamespaceStatus> spaces;
  driver.Run([&](Cache& cache) {
    tenants = cache.ListTenants();
    spaces = cache.ListNamespaces();
  });
  std::ranges::sort(spaces, {}, [](const NamespaceStatus& one) {
    return std::tie(one.tenant, one.model, one.id);
  });
  std::vector<std::shared_ptr<Worker>> workers = driver.Workers();
  std::ranges::sort(workers, {}, &Worker::id);
  const std::shared_ptr<const Bindings> bindings = driver.bindings();
  for (const TenantStatus& tenant : tenants) Describe(tenant, *bindings, *reply.add_tenants());
  for (const NamespaceStatus& space : spaces) DescribeNamespace(space, *reply.add_namespaces());
  for (const auto& worker : workers) DescribeWorker(driver, *worker, *reply.add_workers());
  return absl::OkStatus();
}

}  // namespace kvtier::daemon
