// What each setting means. config.cc and config_sources.cc find their values.
#include <fmt/format.h>

#include <array>

#include "absl/strings/numbers.h"
#include "base/errors.h"
#include "base/size_text.h"
#include "base/text.h"
#include "daemon/config.h"
#include "storage/extent.h"

namespace kvtier::daemon {
namespace {

template <typename Target, typename Value>
absl::Status Store(Target& target, const absl::StatusOr<Value>& value) {
  if (value.ok()) target = static_cast<Target>(*value);
  return value.status();
}

// CheckPathSpelling has seen it, and knows where it was written.
absl::Status StorePath(std::string& target, const std::string& text) {
  target = text;
  return absl::OkStatus();
}

absl::StatusOr<bool> ParseSwitch(const std::string& text) {
  bool on = text == "on" || text.empty();
  if (on || text == "off" || absl::SimpleAtob(text, &on)) return on;
  return Invalid("{} is neither on nor off", Quoted(text));
}

absl::StatusOr<Bytes> ParseRam(const std::string& text) {
  KVTIER_ASSIGN_OR_RETURN(const Bytes size, ParseSize(text));
  if (size < kPageSize)
    return Invalid("{} is less than one page of {}", Quoted(text), FormatSize(kPageSize));
  return RoundDown(size, kPageSize);
}

// The host is required, because the HTTP server takes a bare port to mean every interface.
absl::StatusOr<std::string> ParseAddress(const std::string& text) {
  if (text == "off") return "";
  const size_t colon = text.rfind(':');
  if (colon == 0 || colon == std::string::npos || text.find(',') != std::string::npos ||
      !ParseCount(text.substr(colon + 1), 0, UINT16_MAX).ok()) {
    return Invalid("{} is neither off nor an address like 127.0.0.1:9477", Quoted(text));
  }
  return text;
}

// The index of `text` among `names`.
absl::StatusOr<size_t> ParseChoice(const std::string& text,
                                   std::initializer_list<std::string_view> names) {
  const auto* found = std::find(names.begin(), names.end(), text);
  if (found == names.end())
    return Invalid("{} is not one of {}", Quoted(text), fmt::join(names, ", "));
  return found - names.begin();
}

template <typename Unit>
absl::StatusOr<Duration> ParseTime(const std::string& text, std::chrono::hours most) {
  KVTIER_ASSIGN_OR_RETURN(const uint64_t count, ParseCount(text, 1, Unit(most).count()));
  return Unit(count);
}

template <Duration Criteria::*kLimit>
absl::Status StoreLimit(const std::string& text, Config& config) {
  return Store(config.criteria.*kLimit,
               ParseTime<std::chrono::milliseconds>(text, std::chrono::hours(1)));
}

// In the largest unit that loses nothing.
std::string ExactSize(Bytes size) {
  if (size == Bytes(0)) return "0";
  for (const uint64_t base : {1024, 1000}) {
    uint64_t count = size.count();
    size_t power = 0;
    for (; power < 4 && count % base == 0; count /= base) ++power;
    if (power > 1) return fmt::format("{}{}{}B", count, " KMGT"[power], base == 1024 ? "i" : "");
  }
  return fmt::format("{}B", size.count());
}

constexpr std::chrono::hours kDay{24};

using Text = const std::string&;

constexpr std::array kSettings = {
    Setting{"runtime-dir", "DIR", "", "Where the sockets go (default: $XDG_RUNTIME_DIR/kvtier)",
            [](Text text, Config& config) { return StorePath(config.runtime_dir, text); }},
    Setting{"state-dir", "DIR", "",
            "Where invalidations and clears are recorded (default: ~/.local/state/kvtier)",
            [](Text text, Config& config) { return StorePath(config.state_dir, text); }},
    Setting{"ram", "SIZE", "1GiB", "Size of the RAM tier; a tight cgroup limit lowers the default",
            [](Text text, Config& config) { return Store(config.ram, ParseRam(text)); }},
    Setting{"ssd-dir", "DIR", "", "Turns the SSD tier on; repeat it for each disk",
            [](Text text, Config& config) {
              return StorePath(config.ssd.directories.emplace_back(), text);
            },
            Setting::kNeedsRestart, /*is_list=*/true},
    Setting{"ssd", "SIZE", "8GiB",
            "Budget for all in the SSD directories; a small disk lowers the default",
            [](Text text, Config& config) { return Store(config.ssd.budget, ParseSize(text)); },
            Setting::kLive},
    Setting{"min-free", "SIZE", "1GiB", "Free space that the SSD tier leaves on its file systems",
            [](Text text, Config& config) { return Store(config.ssd.min_free, ParseSize(text)); },
            Setting::kLive},
    Setting{"ssd-timeout-seconds", "N", "20",
            "How long the SSD may finish nothing before it is taken out of service",
            [](Text text, Config& config) {
              return Store(config.ssd_timeout, ParseTime<std::chrono::seconds>(text, kDay));
            }},
    Setting{"ssd-codec", "NAME", "none", "zstd compresses what is written to the SSD, without loss",
            [](Text text, Config& config) {
              return Store(config.ssd.codec, ParseChoice(text, {"none", "zstd"}));
            }},
    Setting{"gpu", "SIZE", "0", "Size of the GPU tier's pool on each GPU; the tier is off at 0",
            [](Text text, Config& config) { return Store(config.gpu.pool, ParseSize(text)); }},
    Setting{"gpu-device", "UUID", "", "A GPU that gets a pool; repeat it for more (default: all)",
            [](Text text, Config& config) {
              if (!text.empty()) config.gpu.pool_devices.push_back(text);
              return absl::OkStatus();
            },
            Setting::kNeedsRestart, /*is_list=*/true},
    Setting{
        "share-gpu-pool", "on|off", "off",
        "Let workers map the GPU tier, which lets any of them read or damage it",
        [](Text text, Config& config) { return Store(config.gpu.share_pool, ParseSwitch(text)); }},
    Setting{"gpu-copy", "ENGINE", "auto",
            "dma, kernel, staged or host; auto is staged for small pieces and otherwise dma",
            [](Text text, Config& config) {
              return Store(config.gpu.copy,
                           ParseChoice(text, {"auto", "dma", "kernel", "staged", "host"}));
            }},
    Setting{"remote", "URL", "off",
            "A store to share with other nodes: s3://BUCKET/PREFIX, valkey://HOST, or off",
            [](Text text, Config& config) {
              if (text.empty() || text == "off") return absl::OkStatus();
              config.criteria.has_remote = true;
              return Store(config.remote.address, RemoteAddress::Parse(text));
            }},
    Setting{"remote-wait-ms", "N", "200", "The longest that a lookup waits for the shared store",
            [](Text text, Config& config) {
              return Store(config.remote.wait,
                           ParseTime<std::chrono::milliseconds>(text, std::chrono::hours(1)));
            }},
    Setting{"remote-connections", "N", "8", "How many segments are fetched at once",
            [](Text text, Config& config) {
              return Store(config.remote.connections, ParseCount(text, 1, 128));
            }},
    Setting{"remote-upload-rate", "SIZE", "256MiB",
            "What may be uploaded to the shared store in a second; nothing at 0",
            [](Text text, Config& config) {
              return Store(config.remote.upload_rate, ParseSize(text));
            }},
    Setting{"ssd-waits-for-remote", "on|off", "on",
            "Keep the SSD closed after a start until the shared store has named its invalidations",
            [](Text text, Config& config) {
              return Store(config.remote.guards_ssd, ParseSwitch(text));
            }},
    Setting{"policy", "NAME", "lru", "What to keep: lru or benefit",
            [](Text text, Config& config) {
              return Store(config.policy.kind,
                           ParseChoice(text, {Name(PolicyKind::kLru), Name(PolicyKind::kBenefit)}));
            }},
    Setting{"prefill-us", "N", "200",
            "Microseconds that benefit assumes for a token's prefill until workers report",
            [](Text text, Config& config) {
              return Store(config.policy.prefill_per_token,
                           ParseTime<std::chrono::microseconds>(text, std::chrono::hours(1)));
            }},
    Setting{"ssd-writes-per-day", "SIZE", "0",
            "What benefit may write to the SSD in a day, without limit at 0",
            [](Text text, Config& config) {
              return Store(config.policy.writes_per_day, ParseSize(text));
            }},
    Setting{"tenant-idle-seconds", "N", "3600",
            "How long a tenant may make no request before it loses its fair share",
            [](Text text, Config& config) {
              return Store(config.tenant_idle_time,
                           ParseTime<std::chrono::seconds>(text, 365 * kDay));
            },
            Setting::kLive},
    Setting{"keep-notes", "on|off", "off",
            "Keep the token ids that workers attach for routers, which reveals the prompts",
            [](Text text, Config& config) { return Store(config.keep_notes, ParseSwitch(text)); }},
    Setting{"reproducible", "on|off", "off",
            "For experiments: keep the default costs, and take the policy's clock from "
            "kvtier-bench replay",
            [](Text text, Config& config) {
              return Store(config.policy.fixed_costs, ParseSwitch(text));
            }},
    Setting{"metrics", "HOST:PORT", "127.0.0.1:9477", "Where to serve Prometheus metrics, or off",
            [](Text text, Config& config) { return Store(config.metrics, ParseAddress(text)); }},
    Setting{"arena-view", "on|off", "off",
            "Let workers map the RAM tier read-only, which shows them every tenant's bytes",
            [](Text text, Config& config) { return Store(config.arena_view, ParseSwitch(text)); }},
    Setting{
        "io-uring", "on|off", "on", "Use io_uring where it is allowed",
        [](Text text, Config& config) { return Store(config.ssd.io_uring, ParseSwitch(text)); }},
    Setting{
        "direct-io", "on|off", "on", "Use O_DIRECT where it is allowed",
        [](Text text, Config& config) { return Store(config.ssd.direct_io, ParseSwitch(text)); }},
    Setting{"max-segments", "N", "4194304",
            "Most segments in all tiers; bounds the memory for metadata",
            [](Text text, Config& config) {
              return Store(config.max_segments, ParseCount(text, 16, 1 << 30));
            }},
    Setting{"drain-seconds", "N", "60", "How long a stop may take to finish the SSD's writes",
            [](Text text, Config& config) {
              return Store(config.drain_time, ParseTime<std::chrono::seconds>(text, kDay));
            },
            Setting::kLive},
    Setting{"check-window-seconds", "N", "300", "How far back kvtier check looks",
            [](Text text, Config& config) {
              return Store(config.criteria.window, ParseTime<std::chrono::seconds>(text, kDay));
            }},
    Setting{"check-ssd-write-ms", "N", "500", "Limit for the p95 of SSD writes",
            StoreLimit<&Criteria::ssd_write_p95>, Setting::kLive},
    Setting{"check-ssd-read-ms", "N", "200", "Limit for the p95 of SSD reads",
            StoreLimit<&Criteria::ssd_read_p95>, Setting::kLive},
    Setting{"check-ram-ms", "N", "150", "Limit for the p95 of RAM reads and writes",
            StoreLimit<&Criteria::ram_p95>, Setting::kLive},
    Setting{"check-gpu-ms", "N", "150", "Limit for the p95 of the GPU tier's reads and writes",
            StoreLimit<&Criteria::gpu_p95>, Setting::kLive},
    Setting{"check-remote-write-ms", "N", "2000",
            "Limit for the p95 of uploads to the shared store",
            StoreLimit<&Criteria::remote_write_p95>, Setting::kLive},
    Setting{"check-remote-read-ms", "N", "1000",
            "Limit for the p95 of fetches from the shared store",
            StoreLimit<&Criteria::remote_read_p95>, Setting::kLive},
    Setting{"check-hit-percent", "N", "30", "Share of requested tokens that hits must exceed",
            [](Text text, Config& config) -> absl::Status {
              KVTIER_ASSIGN_OR_RETURN(const uint64_t percent, ParseCount(text, 0, 99));
              config.criteria.hit_rate = static_cast<double>(percent) / 100;
              return absl::OkStatus();
            },
            Setting::kLive},
    Setting{"goodput-ttft-ms", "N", "2000", "Longest TTFT of a good request",
            StoreLimit<&Criteria::good_ttft>, Setting::kLive},
    Setting{"goodput-tpot-ms", "N", "100", "Longest TPOT of a good request",
            StoreLimit<&Criteria::good_tpot>, Setting::kLive},
    Setting{
        "log-level", "LEVEL", "info", "debug, info, warning or error",
        [](Text text, Config& config) {
          return Store(config.log_level, ParseChoice(text, {"debug", "info", "warning", "error"}));
        },
        Setting::kLive},
};

}  // namespace

std::span<const Setting> Settings() { return kSettings; }

std::string Setting::Spell(const std::vector<std::string>& values) const {
  if (is_list) return fmt::format("[{:?}]", fmt::join(values, ", "));
  const std::string text = values.empty() ? "" : values.back();
  if (value_name == "SIZE") return Quoted(ExactSize(ParseSize(text).value()));
  if (value_name == "N") return std::to_string(ParseCount(text, 0, UINT64_MAX).value());
  if (value_name == "on|off") return ParseSwitch(text).value() ? "true" : "false";
  return Quoted(text);
}

}  // namespace kvtier::daemon
