#pragma once

#include <functional>
#include <memory>
#include <string>

#include "daemon/telemetry/snapshot.h"

namespace prometheus {
class Collectable;
class Exposer;
}  // namespace prometheus

namespace kvtier::daemon {

// Serves /metrics over HTTP.
class MetricsServer {
 public:
  static absl::StatusOr<std::unique_ptr<MetricsServer>> Listen(const std::string& address);
  ~MetricsServer();

  void Serve(std::function<Snapshot()> take_snapshot);

  // With the real port, if 0 was asked for.
  const std::string& address() const { return address_; }

 private:
  MetricsServer() = default;

  std::shared_ptr<prometheus::Collectable> collector_;
  std::unique_ptr<prometheus::Exposer> exposer_;
  std::string address_;
};

}  // namespace kvtier::daemon
