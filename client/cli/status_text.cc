#include <fmt/format.h>

#include "base/text.h"
#include "client/cli/output.h"

namespace kvtier {
namespace {

std::string Uptime(double seconds) {
  const auto whole = static_cast<uint64_t>(seconds);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

std::string TierTable(const v1::StatusReply& status) {
  constexpr const char* kRow = "{:<5}{:>11}{:>11}{:>10}{:>8}{:>11}{:>11}{:>11}\n";
  std::string text = fmt::format(kRow, "tier", "used", "capacity", "segments", "hits", "read",
                                 "written", "evictions");
  for (const v1::TierStatus& tier : status.tiers()) {
    text += fmt::format(kRow, tier.name(), Size(tier.used_bytes()), Size(tier.capacity_bytes()),
                        tier.segments(), Percent(tier.hit_tokens(), status.requested_tokens()),
                        Size(tier.read_bytes()), Size(tier.written_bytes()), tier.evictions());
  }
  return text;
}

std::string PhaseTable(const v1::StatusReply& status) {
  if (status.phases().empty()) return "";
  constexpr const char* kRow = "{:<8}{:>12}{:>12}{:>12}\n";
  std::string text = fmt::format(kRow, "phase", "samples", "total", "mean");
  for (const v1::PhaseStatus& phase : status.phases()) {
    text += fmt::format(
        kRow, phase.name(), phase.samples(), fmt::format("{:.3f} s", phase.seconds()),
        fmt::format("{:.3f} ms", phase.seconds() * 1e3 / static_cast<double>(phase.samples())));
  }
  return text + "\n";
}

std::string MissLine(const v1::StatusReply& status) {
  std::vector<std::string> counts;
  for (const v1::MissCount& miss : status.misses())
    counts.push_back(fmt::format("{} {}", miss.requests(), miss.reason()));
  return counts.empty() ? "" : fmt::format("Misses: {}\n", fmt::join(counts, ", "));
}

std::string DeviceLines(const v1::DeviceStatus& device, uint64_t pinned_bytes) {
  std::string text = fmt::format(
      "GPU: {} ({}){}; copies by {}; {} of RAM pinned\n", device.name(), device.uuid(),
      device.holds_pool() ? " holds a pool of the GPU tier" : "",
      device.largest_piece_for_kernel_bytes() == 0 ? "DMA" : "kernel", Size(pinned_bytes));
  if (!device.error().empty()) text += fmt::format("GPU copies are failing: {}\n", device.error());
  return text;
}

std::string SsdLines(const v1::SsdStatus& ssd) {
  std::string text = fmt::format(
      "SSD: budget {} in {}; {}, {}; {} waiting to be written; {} damaged segments dropped\n",
      Size(ssd.budget_bytes()), fmt::join(ssd.directories(), ", "),
      ssd.io_uring() ? "io_uring" : "plain I/O", ssd.direct_io() ? "O_DIRECT" : "page cache",
      Size(ssd.unwritten_bytes()), ssd.damaged_segments());
  if (!ssd.fallback_reason().empty())
    text += fmt::format("SSD is slower than it could be: {}\n", ssd.fallback_reason());
  for (const v1::StoreStatus& store : ssd.stores()) {
    const bool several = ssd.stores_size() > 1;
    if (several) {
      text += fmt::format("  {}: {} segments, {} of a share of {}\n", store.directory(),
                          store.segments(), Size(store.used_bytes()), Size(store.share_bytes()));
    }
    if (store.state_reason().empty()) continue;
    text += fmt::format("{} is {}: {}\n", several ? "    This store" : "SSD",
                        store.state() == "read_only" ? "read-only" : "out of service",
                        store.state_reason());
  }
  if (!ssd.write_error().empty() && ssd.write_error() != ssd.state_reason())
    text += fmt::format("SSD writes are failing: {}\n", ssd.write_error());
  return text;
}

std::string RemoteLines(const v1::RemoteStatus& remote) {
  std::string text = fmt::format(
      "Shared store: {}; {} fetched, {} uploaded, {} uploads pending; answers in {:.2f} ms{}\n",
      remote.address(), Size(remote.read_bytes()), Size(remote.written_bytes()),
      remote.pending_uploads(), remote.latency_seconds() * 1e3,
      remote.has_bytes_per_second()
          ? fmt::format(" and sends {}/s", Size(static_cast<uint64_t>(remote.bytes_per_second())))
          : "");
  if (!remote.bypass_reason().empty())
    return text + fmt::format("The shared store is bypassed: {}\n", remote.bypass_reason());
  if (!remote.upload_error().empty())
    text += fmt::format("Uploads to the shared store are failing: {}\n", remote.upload_error());
  return text;
}

std::string SizingLines(const v1::SizingStatus& sizing) {
  constexpr const char* kRow = "{:<5}{:>11}{:>11}{:>10}{:>10}{}\n";
  const auto rate = [](double share) { return fmt::format("{:.1f}%", 100 * share); };
  std::string text;
  for (const v1::SizeEstimate& estimate : sizing.estimates()) {
    if (text.empty()) text = fmt::format(kRow, "size", "ram", "ssd", "hit rate", "from ram", "");
    text += fmt::format(kRow, fmt::format("{:g}x", estimate.scale()), Size(estimate.ram_bytes()),
                        Size(estimate.ssd_bytes()), rate(estimate.hit_rate()),
                        rate(estimate.ram_hit_rate()),
                        estimate.scale() == 1 ? "  measured" : "  estimated");
  }
  return fmt::format("\n{}{}\n", text, sizing.advice());
}

}  // namespace

std::string ReloadTroubles(const v1::ReloadStatus& reload) {
  std::string text;
  if (!reload.failure().empty())
    text +=
        fmt::format("The latest reload failed, and the old settings stay: {}\n", reload.failure());
  if (!reload.need_restart().empty())
    text +=
        fmt::format("Restart the daemon to apply {}.\n", fmt::join(reload.need_restart(), ", "));
  return text;
}

std::string StatusText(const v1::StatusReply& status) {
  uint64_t hit_tokens = 0;
  for (const v1::TierStatus& tier : status.tiers()) hit_tokens += tier.hit_tokens();
  std::string text = fmt::format("kvtierd {}, policy {}, up {}, CPU {:.1f} s\n\n{}\n{}",
                                 status.version(), status.policy(), Uptime(status.uptime_seconds()),
                                 status.cpu_seconds(), TierTable(status), PhaseTable(status));
  text += fmt::format("Requests: {}, hit rate {}; {} tokens restored, {} left to prefill\n",
                      status.requests(), Percent(hit_tokens, status.requested_tokens()),
                      status.restored_tokens(), status.suffix_prefill_tokens());
  text += MissLine(status);
  text += fmt::format(
      "Now: {} workers, {} regions, {} tenants, {} namespaces, {} leases, {} loads, {} holds\n",
      status.workers(), status.regions(), status.tenants(), status.namespaces(), status.leases(),
      status.loads(), status.holds());
  std::vector<std::string> models;
  for (const std::string& model : status.models()) models.push_back(Quoted(model));
  if (!models.empty())
    text += fmt::format("Models: {}; {} pinned\n", fmt::join(models, ", "),
                        Size(status.pinned_bytes()));
  text += status.has_ssd() ? SsdLines(status.ssd())
                           : "SSD: off; nothing survives a restart without --ssd-dir\n";
  if (status.has_remote()) text += RemoteLines(status.remote());
  for (const v1::DeviceStatus& device : status.devices())
    text += DeviceLines(device, status.arena_pinned_bytes());
  for (const v1::GpuPath& path : status.gpu_paths()) {
    text += fmt::format("Worker {} on {} takes the {} path: {}\n", Quoted(path.worker()),
                        Quoted(path.device()), path.path(), Quoted(path.reason()));
  }
  text += ReloadTroubles(status.reload());
  if (!status.metrics_address().empty())
    text += fmt::format("Metrics: http://{}/metrics\n", status.metrics_address());
  if (status.has_sizing()) text += SizingLines(status.sizing());
  return text;
}

}  // namespace kvtier
