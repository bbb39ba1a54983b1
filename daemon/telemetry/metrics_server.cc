#include "daemon/telemetry/metrics_server.h"

#include <CivetServer.h>
#include <prometheus/text_serializer.h>

#include <atomic>

#include "base/errors.h"
#include "daemon/telemetry/metrics.h"

namespace kvtier::daemon {
namespace {

class Page final : public CivetHandler {
 public:
  void Set(std::function<absl::StatusOr<std::string>()> render) {
    render_ = std::move(render);
    ready_ = true;
  }

  bool handleGet(CivetServer* /*server*/, mg_connection* connection) override {
    const absl::StatusOr<std::string> page =
        ready_ ? render_() : absl::UnavailableError("the daemon is starting");
    const std::string body = page.ok() ? *page : fmt::format("{}\n", Message(page.status()));
    const std::string response = fmt::format(
        "HTTP/1.1 {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: "
        "{}\r\nConnection: close\r\n\r\n{}",
        page.ok() ? "200 OK" : "503 Service Unavailable", body.size(), body);
    mg_write(connection, response.data(), response.size());
    return true;
  }

 private:
  std::function<absl::StatusOr<std::string>()> render_;
  std::atomic<bool> ready_ = false;
};

}  // namespace

struct MetricsServer::Parts {
  Page metrics;
  Page health;
  std::optional<CivetServer> server;
};

MetricsServer::MetricsServer() : parts_(std::make_unique<Parts>()) {}
MetricsServer::~MetricsServer() = default;

absl::StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Listen(const std::string& address) {
  std::unique_ptr<MetricsServer> self(new MetricsServer());
  Parts& parts = *self->parts_;
  try {
    parts.server.emplace(std::vector<std::string>{"listening_ports", address, "num_threads", "4",
                                                  "request_timeout_ms", "5000"});
  } catch (const CivetException&) {
    return Error(Code::kUnavailable,
                 "cannot listen on --metrics {}: the port is taken or the address is not this "
                 "machine's; choose another, or off",
                 address);
  }
  parts.server->addHandler("/metrics", parts.metrics);
  parts.server->addHandler("/healthz", parts.health);
  self->address_ = fmt::format("{}:{}", address.substr(0, address.rfind(':')),
                               parts.server->getListeningPorts().front());
  return self;
}

void MetricsServer::Serve(std::function<Snapshot()> take_snapshot,
                          std::function<absl::StatusOr<std::string>()> health) {
  parts_->metrics.Set([take_snapshot = std::move(take_snapshot)] {
    return prometheus::TextSerializer().Serialize(MetricsOf(take_snapshot()));
  });
  parts_->health.Set(std::move(health));
}

}  // namespace kvtier::daemon
