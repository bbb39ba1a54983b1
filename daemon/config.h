#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/log.h"
#include "daemon/telemetry/criteria.h"
#include "policy/types.h"
#include "storage/ssd/ssd_config.h"

namespace kvtier::daemon {

enum class GpuCopy : uint8_t { kAuto, kDma, kKernel, kStaged, kHost };

struct GpuConfig {
  Bytes pool;                             // On each GPU; zero for no GPU tier.
  std::vector<std::string> pool_devices;  // UUIDs; none for every GPU.
  bool share_pool = false;
  GpuCopy copy = GpuCopy::kAuto;
};

// A setting's values as they were written, and where.
struct Given {
  enum From : uint8_t { kDefault, kFile, kEnvironment, kFlag };

  bool chosen() const { return from != kDefault; }

  std::vector<std::string> values;
  std::string source;  // To begin an error with: "kvtier.toml:3: ram", "--ram".
  std::string origin;  // For --check-config: "kvtier.toml:3", "flag --ram".
  From from = kDefault;
  bool refused = false;  // What was written is wrong, so nothing is concluded from it.
};

using GivenByName = std::map<std::string_view, Given>;

struct Config {
  std::string runtime_dir;
  std::string state_dir;
  Bytes ram;
  SsdConfig ssd;  // No SSD tier without directories.
  GpuConfig gpu;
  PolicyConfig policy;
  std::string metrics;  // Empty for none.
  // Whether to stop if the metrics port is taken, which is not worth it for a default.
  bool metrics_required = false;
  bool arena_view = false;
  size_t max_segments = 0;
  Duration drain_time{};
  Duration ssd_timeout{};
  Criteria criteria;
  Level log_level = Level::kInfo;
  GivenByName given;  // Of every setting.
  std::vector<std::string> warnings;
};

// "min-free" is the flag --min-free, the variable KVTIER_MIN_FREE and the TOML key min_free.
struct Setting {
  // Reloader::Apply must know what to do with a live one.
  enum Change : uint8_t { kNeedsRestart, kLive };

  std::string key() const;
  // Valid values as TOML, the same for all ways of writing them.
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
// One status with a line for each. It is kInvalidArgument if any is.
absl::Status Combined(const Problems& problems);

// Each setting comes from its flag, else the environment, else the file, else its default.
// `flags` holds the values given for each of Settings(), and may be shorter; `file` may be empty.
// Each problem names where its value came from, and leaves that setting at its default. Sizes are
// fitted to the machine, which is only read.
Config ReadConfig(const std::vector<std::vector<std::string>>& flags, const std::string& file,
                  Problems& problems);
// The same, with the problems combined.
absl::StatusOr<Config> LoadConfig(const std::vector<std::vector<std::string>>& flags,
                                  const std::string& file);

// A line for each setting, with its value and where that came from.
std::string DescribeConfig(const Config& config);

}  // namespace kvtier::daemon
