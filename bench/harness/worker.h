#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/harness/daemon_process.h"
#include "bench/harness/temp_dir.h"
#include "kvtier/client.h"

namespace kvtier::bench {

// For calls that should succeed.
inline constexpr std::chrono::minutes kAmpleTime{5};

// Chains with different numbers share no key.
KeyChain NumberedChain(uint64_t number, size_t length);

absl::Status CheckComplete(const LoadResult& result, size_t length);

// A benchmark's client and its one namespace.
struct Worker {
  explicit Worker(const ClientOptions& options) : client(options) {}

  absl::Status Open(const std::string& model, Tokens per_segment);
  Lease Acquire(KeySpan keys);
  // These fail unless every segment is stored, or comes from `tier`.
  absl::Status Publish(KeySpan keys, std::vector<Placement> from, void* stream = nullptr);
  absl::Status Load(KeySpan keys, Tier tier, std::vector<Placement> into,
                    const TransferOptions& options = {.timeout = kAmpleTime});

  Client client;
  Namespace space;
};

// A daemon of the benchmark's own, in `dir`, and a worker of it whose region is `memory`.
struct OwnDaemon {
  // Kills the running daemon, if any. Returns the time until the new daemon first answers. `flags`
  // must set --ssd.
  absl::StatusOr<Duration> Restart(std::vector<std::string> flags);
  // Publishes the positions from `first` on, each from the start of the region. The earlier keys
  // only link them to their chain. The policy may decline them.
  absl::Status Fill(KeySpan keys, Bytes segment, uint32_t first = 0);

  TempDir dir;
  SharedMemory memory;
  Tokens per_segment{16};
  Layout layout;
  std::optional<DaemonProcess> running;
  std::optional<Worker> worker;
  Region region;
};

}  // namespace kvtier::bench
