#pragma once

#include <memory>
#include <string>
#include <vector>

#include "daemon/config.h"

namespace kvtier::daemon {

class Driver;
class GrpcServers;
class MemoryServer;
class MetricsServer;
class Reloader;
class Remote;
class RuntimeHome;
class StoreKeeper;
class Upkeep;
struct CacheStatus;
struct DaemonFacts;

// A running daemon: the tiers and the servers in front of them.
class Daemon {
 public:
  // Returns once the daemon accepts calls.
  static absl::StatusOr<std::unique_ptr<Daemon>> Start(const Config& config);
  // Waits for the I/O in flight, which a hung disk can make endless.
  ~Daemon();

  // Lets running transfers finish, ends the workers' streams, and flushes pending writes to the
  // SSD, all within the configured drain time.
  absl::Status Drain();

  // Passes if the sockets, the cache core, its clock and the copy threads answer by the deadline.
  // The SSD is not checked, since the RAM tier serves without it. Thread-safe.
  absl::Status CheckAlive(Time deadline);
  // Fails after a GPU error that only a restart of the daemon can clear. Thread-safe.
  absl::Status CheckGpus() const;
  // The body of /healthz. A fault that a restart would not fix gives a "degraded" line instead of
  // an error. Thread-safe.
  absl::StatusOr<std::string> Health() const;
  // One line on the tiers, the hits and what needs an operator. Thread-safe.
  std::string Summary() const;

  Driver& driver() { return *driver_; }
  Reloader& reloader() { return *reloader_; }

 private:
  Daemon();
  absl::Status StartMetrics();
  std::vector<std::string> Troubles(const CacheStatus& cache) const;
  void StopServers();

  std::unique_ptr<RuntimeHome> home_;
  std::unique_ptr<DaemonFacts> facts_;
  std::unique_ptr<Driver> driver_;
  std::unique_ptr<Remote> remote_;  // Null without a shared store.
  std::vector<std::unique_ptr<StoreKeeper>> store_keepers_;
  std::unique_ptr<Upkeep> upkeep_;
  std::unique_ptr<Reloader> reloader_;
  std::unique_ptr<MetricsServer> metrics_;
  std::unique_ptr<MemoryServer> memory_;
  std::unique_ptr<GrpcServers> grpc_;
};

}  // namespace kvtier::daemon
