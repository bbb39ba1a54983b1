#include "daemon/telemetry/metrics_server.h"

#include <prometheus/collectable.h>
#include <prometheus/exposer.h>

#include "base/errors.h"
#include "daemon/telemetry/metrics.h"

namespace kvtier::daemon {
namespace {

class Collector final : public prometheus::Collectable {
 public:
  explicit Collector(std::function<Snapshot()> take_snapshot)
      : take_snapshot_(std::move(take_snapshot)) {}
  std::vector<prometheus::MetricFamily> Collect() const override {
    return MetricsOf(take_snapshot_());
  }

 private:
  std::function<Snapshot()> take_snapshot_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Listen(const std::string& address) {
  std::unique_ptr<MetricsServer> server(new MetricsServer());
  try {
    server->exposer_ = std::make_unique<prometheus::Exposer>(address);
  } catch (const std::exception&) {
    return Error(Code::kUnavailable,
                 "cannot listen on --metrics {}: the port is taken or the address is not this "
                 "machine's; choose another, or off",
                 address);
  }
  server->address_ = fmt::format("{}:{}", address.substr(0, address.rfind(':')),
                                 server->exposer_->GetListeningPorts().front());
  return server;
}

void MetricsServer::Serve(std::function<Snapshot()> take_snapshot) {
  collector_ = std::make_shared<Collector>(std::move(take_snapshot));
  exposer_->RegisterCollectable(collector_);
}

MetricsServer::~MetricsServer() = default;

}  // namespace kvtier::daemon
