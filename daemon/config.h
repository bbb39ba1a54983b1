// The daemon's settings, and how they are read from flags, the environment and a TOML file.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/bindings.h"
#include "daemon/cache/quota.h"
#include "daemon/log.h"
#include "daemon/remote/config.h"
#include "daemon/telemetry/criteria.h"
#include "policy/types.h"
#include "storage/numa.h"
#include "storage/ssd/ssd_config.h"

namespace kvtier::daemon {

// The values of --gpu-copy, which says how KV reaches a worker's GPU memory.
enum class GpuCopy : uint8_t { kAuto, kDma, kKernel, kStaged, kHost };

struct GpuConfig {
  Bytes pool;                             // The GPU tier's size on each GPU; zero for none.
  std::vector<std::string> pool_devices;  // UUIDs; empty for every GPU.
  bool share_pool = false;
  GpuCopy copy = GpuCopy::kAuto;
};

// A setting's values as the operator wrote them, and where they were written.
struct Given {
  enum From : uint8_t { kDefault, kFile, kEnvironment, kFlag };

  bool chosen() const { return from != kDefault; }

  std::vector<std::string> values;
  std::string source;  // To begin an error with: "kvtier.toml:3: ram", "--ram".
  std::string origin;  // For --check-config: "kvtier.toml:3", "flag --ram".
  From from = kDefault;
  bool refused = false;  // The value is invalid, so checks that depend on it are skipped.
};

using GivenByName = std::map<std::string_view, Given>;

struct Config {
  std::string runtime_dir;
  std::string state_dir;
  Bytes ram;
  std::vector<NumaNode> numa_nodes = UsableNumaNodes();
  SsdConfig ssd;  // No SSD tier without directories.
  GpuConfig gpu;
  RemoteConfig remote;
  PolicyConfig policy;
  std::string metrics;  // Empty for none.
  // Whether a taken metrics port stops the start. It does only if the operator chose the address.
  bool metrics_required = false;
  bool arena_view = false;
  bool keep_notes = false;
  Quotas quotas;  // Has every tenant of the file.
  Bindings bindings;
  Duration tenant_idle_time{};
  size_t max_segments = 0;
  Duration drain_time{};
  Duration ssd_timeout{};
  Criteria criteria;
  Level log_level = Level::kInfo;
  // What it was read from, for a reload; see ReadConfig.
  std::vector<std::vector<std::string>> flags;
  std::string file;
  GivenByName given;  // Has an entry for every setting.
  std::vector<std::string> warnings;
};

// Defines one setting. The name "min-free" gives the flag --min-free, the environment variable
// KVTIER_MIN_FREE and the TOML key min_free.
struct Setting {
  // A reload can change a kLive setting. Reloader::Apply needs code for each such setting.
  enum Change : uint8_t { kNeedsRestart, kLive };

  std::string key() const;
  // Formats valid `values` as TOML. Equal values give equal text, however they were written.
  std::string Spell(const std::vector<std::string>& values) const;

  std::string_view name;
  std::string_view value_name;     // SIZE, N, on|off, DIR and UUID also say which TOML types fit.
  std::string_view default_value;  // Empty if there is none, or it is computed.
  std::string_view help;
  absl::Status (*apply)(const std::string& value, Config& config);
  Change change = kNeedsRestart;
  bool is_list = false;
};

std::span<const Setting> Settings();

using Problems = std::vector<absl::Status>;
// Joins the problems into one status, a line each. Its code is kInvalidArgument if any problem's
// is.
absl::Status Combined(const Problems& problems);
// The message of such a status, without its line breaks.
std::string InOneLine(const absl::Status& combined);

// Each setting comes from its flag, else the environment, else `file` (if not empty), else its
// default. `flags[i]` holds the values given for Settings()[i]; trailing entries may be left out.
// An invalid value adds a problem that names its source, and leaves the setting at its default.
// Sizes are checked against the machine (see machine.h). No file is changed.
Config ReadConfig(const std::vector<std::vector<std::string>>& flags, const std::string& file,
                  Problems& problems);
// Like ReadConfig, but returns the problems as one error.
absl::StatusOr<Config> LoadConfig(const std::vector<std::vector<std::string>>& flags,
                                  const std::string& file);

// Fails if tenants are bound while `sharing` lets workers map a whole tier.
absl::Status CheckIsolation(const Bindings& bindings, const Config& sharing);

// A line for each setting, with its value and where that came from, and one for each tenant.
std::string DescribeConfig(const Config& config);

}  // namespace kvtier::daemon
