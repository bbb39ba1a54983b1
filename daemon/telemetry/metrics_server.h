#pragma once

#include <functional>
#include <memory>
#include <string>

#include "daemon/telemetry/snapshot.h"

namespace kvtier::daemon {

// Serves /metrics and /healthz over HTTP. It uses prometheus-cpp's own web server directly, because
// the Exposer in front of that cannot answer a health check with a failure.
class MetricsServer {
 public:
  // Until Serve is called, both paths answer 503.
  static absl::StatusOr<std::unique_ptr<MetricsServer>> Listen(const std::string& address);
  ~MetricsServer();

  void Serve(std::function<Snapshot()> take_snapshot,
             std::function<absl::StatusOr<std::string>()> health);

  // The address being served. If port 0 was requested, this has the port that the kernel chose.
  const std::string& address() const { return address_; }

 private:
  struct Parts;

  MetricsServer();

  std::unique_ptr<Parts> parts_;
  std::string address_;
};

}  // namespace kvtier::daemon
