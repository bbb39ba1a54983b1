// Each call has a thread of its own, so a worker that stops reading stalls only itself. gRPC's
// callback API would save threads, but in gRPC 1.51 its threads sleep for 100 ms after an idle
// second, which would land in the time to first token.
#include "daemon/rpc/grpc_servers.h"

#include <grpcpp/create_channel_posix.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "absl/strings/numbers.h"
#include "absl/synchronization/mutex.h"
#include "base/descriptor_socket.h"
#include "base/errors.h"
#include "base/limits.h"
#include "daemon/reload.h"
#include "daemon/rpc/admin_calls.h"
#include "daemon/rpc/listener.h"
#include "kvtier/v1/admin.grpc.pb.h"
#include "kvtier/v1/cache.grpc.pb.h"
#include "proto/grpc_glue.h"

namespace kvtier::daemon {
namespace {

using Context = grpc::ServerContext;

// Idle threads beyond this many exit, and must be created again for later calls.
constexpr int kIdleThreads = 16;
// A call beyond these gets RESOURCE_EXHAUSTED at once. Each attached worker keeps one thread.
constexpr int kMostCacheThreads = 4 * kMaxWorkers;
constexpr int kMostAdminThreads = 128;
constexpr int kHealthMilliseconds = 250;
constexpr std::chrono::milliseconds kPauseWithoutDescriptors{10};

// gRPC names a connection that it was handed "fd:N". The number can belong to a newer connection
// only after this call's own has closed, when no reply reaches the caller any more.
std::optional<Peer> PeerOf(const Context* context) {
  const std::string name = context->peer();
  int socket = -1;
  return name.starts_with("fd:") && absl::SimpleAtoi(name.substr(3), &socket) ? Peer::Of(socket)
                                                                              : std::nullopt;
}

Call CallOf(Driver& driver, Context* context, Remote* remote = nullptr) {
  const auto left = context->deadline() - std::chrono::system_clock::now();
  const Time deadline = left > std::chrono::hours(24) ? Time::max() : Clock::now() + left;
  return {driver,
          deadline,
          [context] { return context->IsCancelled(); },
          [context] { context->TryCancel(); },
          [context] { return PeerOf(context); },
          remote};
}

auto ReaderOf(auto* stream) {
  return [stream](auto& message) { return stream->Read(&message); };
}

auto WriterOf(auto* stream) {
  return [stream](const auto& message) { return stream->Write(message); };
}

// Sends the last message and the status together.
grpc::Status Finish(const absl::Status& status, auto* stream, const auto& last) {
  if (status.ok()) stream->WriteLast(last, {});
  return ToGrpc(status);
}

class CacheService final : public v1::Cache::Service {
 public:
  CacheService(Driver& driver, bool arena_view, Remote* remote)
      : driver_(driver), arena_view_(arena_view), remote_(remote) {}

#define KVTIER_UNARY(Name)                                                                      \
  grpc::Status Name(Context* context, const v1::Name##Request* request, v1::Name##Reply* reply) \
      override {                                                                                \
    const absl::Status allowed =                                                                \
        driver_.CheckCaller(request->worker_token(), [&] { return PeerOf(context); });          \
    return ToGrpc(allowed.ok() ? Serve(driver_, *request, *reply) : allowed);                   \
  }
  KVTIER_UNARY(OpenNamespace)
  KVTIER_UNARY(CloseNamespace)
  KVTIER_UNARY(Register)
  KVTIER_UNARY(Unregister)
  KVTIER_UNARY(Probe)
  KVTIER_UNARY(Release)
  KVTIER_UNARY(Cancel)
  KVTIER_UNARY(CloseView)
  KVTIER_UNARY(Report)
#undef KVTIER_UNARY

  grpc::Status Acquire(Context* context, const v1::AcquireRequest* request,
                       v1::AcquireReply* reply) override {
    return ToGrpc(ServeAcquire(CallOf(driver_, context, remote_), *request, *reply));
  }

  grpc::Status Attach(
      Context* context,
      grpc::ServerReaderWriter<v1::AttachReply, v1::AttachRequest>* stream) override {
    return ToGrpc(
        ServeAttach(CallOf(driver_, context), arena_view_, ReaderOf(stream), WriterOf(stream)));
  }

  grpc::Status Load(Context* context, const v1::LoadRequest* request,
                    grpc::ServerWriter<v1::LoadReply>* stream) override {
    v1::LoadReply last;
    return Finish(ServeLoad(CallOf(driver_, context), *request, WriterOf(stream), last), stream,
                  last);
  }

  grpc::Status View(Context* context, const v1::ViewRequest* request,
                    v1::ViewReply* reply) override {
    return ToGrpc(ServeView(CallOf(driver_, context), arena_view_, *request, *reply));
  }

  grpc::Status Read(Context* context, const v1::ReadRequest* request,
                    grpc::ServerWriter<v1::ReadReply>* stream) override {
    v1::ReadReply last;
    return Finish(ServeRead(CallOf(driver_, context), *request, WriterOf(stream), last), stream,
                  last);
  }

  grpc::Status Publish(
      Context* context,
      grpc::ServerReaderWriter<v1::PublishReply, v1::PublishRequest>* stream) override {
    v1::PublishReply last;
    return Finish(
        ServePublish(CallOf(driver_, context, remote_), ReaderOf(stream), WriterOf(stream), last),
        stream, last);
  }

  grpc::Status Write(Context* context, grpc::ServerReader<v1::WriteRequest>* stream,
                     v1::PublishResult* reply) override {
    return ToGrpc(ServeWrite(CallOf(driver_, context, remote_), ReaderOf(stream), *reply));
  }

  grpc::Status Watch(Context* context, const v1::WatchRequest* request,
                     grpc::ServerWriter<v1::WatchReply>* stream) override {
    return ToGrpc(ServeWatch(CallOf(driver_, context), *request, WriterOf(stream)));
  }

 private:
  Driver& driver_;
  const bool arena_view_;
  Remote* const remote_;
};

class AdminService final : public v1::Admin::Service {
 public:
  AdminService(Driver& driver, Upkeep& upkeep, Reloader& reloader, const DaemonFacts& facts)
      : driver_(driver), upkeep_(upkeep), reloader_(reloader), facts_(facts) {}

  grpc::Status Status(Context* /*context*/, const v1::StatusRequest* /*request*/,
                      v1::StatusReply* reply) override {
    Describe(reloader_.latest(), *reply->mutable_reload());
    return ToGrpc(ServeStatus(driver_, facts_, *reply));
  }

  grpc::Status List(Context* /*context*/, const v1::ListRequest* /*request*/,
                    v1::ListReply* reply) override {
    return ToGrpc(ServeList(driver_, *reply));
  }

  grpc::Status Reload(Context* /*context*/, const v1::ReloadRequest* /*request*/,
                      v1::ReloadStatus* reply) override {
    Describe(reloader_.Reload(), *reply);
    return grpc::Status::OK;
  }

  grpc::Status Check(Context* /*context*/, const v1::CheckRequest* /*request*/,
                     v1::CheckReply* reply) override {
    return ToGrpc(ServeCheck(driver_, *reply));
  }

  grpc::Status Flush(Context* context, const v1::FlushRequest* request,
                     v1::FlushReply* reply) override {
    return ToGrpc(ServeFlush(CallOf(driver_, context), *request, *reply));
  }

  grpc::Status Decisions(Context* /*context*/, const v1::DecisionsRequest* request,
                         v1::DecisionsReply* reply) override {
    return ToGrpc(ServeDecisions(driver_, *request, *reply));
  }

  grpc::Status Record(Context* context, const v1::RecordRequest* request,
                      grpc::ServerWriter<v1::RecordReply>* stream) override {
    return ToGrpc(ServeRecord(CallOf(driver_, context), *request, WriterOf(stream)));
  }

  grpc::Status SetClock(Context* /*context*/, const v1::SetClockRequest* request,
                        v1::SetClockReply* /*reply*/) override {
    return ToGrpc(ServeSetClock(driver_, facts_, *request));
  }

#define KVTIER_UPKEEP(Name, Reply)                                                            \
  grpc::Status Name(Context* context, const v1::Name##Request* request, v1::Reply* reply)     \
      override {                                                                              \
    return ToGrpc(Serve(CallOf(driver_, context, facts_.remote), upkeep_, *request, *reply)); \
  }
  KVTIER_UPKEEP(Prune, Removal)
  KVTIER_UPKEEP(Clear, Removal)
  KVTIER_UPKEEP(Invalidate, Removal)
  KVTIER_UPKEEP(Pin, PinReply)
  KVTIER_UPKEEP(SetLimits, LimitsReply)
#undef KVTIER_UPKEEP

 private:
  Driver& driver_;
  Upkeep& upkeep_;
  Reloader& reloader_;
  const DaemonFacts& facts_;
};

class Servers final : public GrpcServers {
 public:
  Servers(Driver& driver, Upkeep& upkeep, Reloader& reloader, const DaemonFacts& facts)
      : driver_(driver),
        cache_(driver, facts.config.arena_view, facts.remote),
        admin_(driver, upkeep, reloader, facts) {}

  ~Servers() override {
    eventfd_write(stop_.get(), 1);
    acceptor_ = {};
    for (const Port& port : ports_) port.server->Shutdown(std::chrono::system_clock::now());
  }

  absl::Status Start(Listener& cache, Listener& admin) {
    KVTIER_RETURN_IF_ERROR(Add(cache_, v1::Cache::service_full_name(), cache, kMostCacheThreads));
    KVTIER_RETURN_IF_ERROR(Add(admin_, v1::Admin::service_full_name(), admin, kMostAdminThreads));
    acceptor_ = std::jthread([this] { Accept(); });
    return absl::OkStatus();
  }

  void ReportStopping() override {
    for (const Port& port : ports_) port.server->GetHealthCheckService()->Shutdown();
  }

 private:
  struct Port {
    Listener& listener;
    std::unique_ptr<grpc::Server> server;
  };

  absl::Status Add(grpc::Service& service, const char* name, Listener& listener, int most_threads) {
    grpc::ServerBuilder builder;
    builder.RegisterService(&service);
    builder.SetMaxReceiveMessageSize(static_cast<int>(kMaxMessageBytes.count()));
    builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, kIdleThreads);
    builder.SetResourceQuota(grpc::ResourceQuota(name).SetMaxThreads(most_threads));
    builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
    // By default, pings less than five minutes apart end an idle connection, and its worker with
    // it.
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
    std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
    if (!server) return Error(Code::kUnavailable, "cannot start the service {}", name);
    server->GetHealthCheckService()->SetServingStatus(name, true);
    ports_.push_back({listener, std::move(server)});
    return absl::OkStatus();
  }

  // gRPC could listen by itself, but could not bind a socket again once it has been deleted.
  void Accept() {
    NameThisThread("kvtier-accept");
    std::vector<pollfd> watched;
    for (const Port& port : ports_) watched.push_back({port.listener.fd(), POLLIN});
    watched.push_back({stop_.get(), POLLIN});
    while (watched.back().revents == 0) {
      if (poll(watched.data(), watched.size(), kHealthMilliseconds) < 0) continue;
      ReportHealth(driver_.Health().ok());
      for (size_t i = 0; i < ports_.size(); ++i) {
        if (watched[i].revents == 0) continue;
        if (UniqueFd connection = ports_[i].listener.Accept(); connection.valid()) {
          grpc::AddInsecureChannelFromFd(ports_[i].server.get(), connection.Release());
        } else {
          std::this_thread::sleep_for(kPauseWithoutDescriptors);
        }
      }
    }
  }

  void ReportHealth(bool healthy) {
    if (std::exchange(healthy_, healthy) == healthy) return;
    for (const Port& port : ports_) port.server->GetHealthCheckService()->SetServingStatus(healthy);
  }

  Driver& driver_;
  bool healthy_ = true;
  CacheService cache_;
  AdminService admin_;
  std::vector<Port> ports_;
  const UniqueFd stop_{eventfd(0, EFD_CLOEXEC)};
  std::jthread acceptor_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServers>> GrpcServers::Start(Listener& cache, Listener& admin,
                                                                Driver& driver, Upkeep& upkeep,
                                                                Reloader& reloader,
                                                                const DaemonFacts& facts) {
  // Debian's Abseil otherwise updates a lock graph, under one global lock, for each of gRPC's
  // mutexes.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  KeepGrpcRunning();
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  auto servers = std::make_unique<Servers>(driver, upkeep, reloader, facts);
  KVTIER_RETURN_IF_ERROR(servers->Start(cache, admin));
  return servers;
}

absl::Status GrpcServers::Ping(const std::string& path, Time deadline) {
  KVTIER_ASSIGN_OR_RETURN(UniqueFd socket, ConnectToDaemon(path, SOCK_STREAM));
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + (deadline - Clock::now()));
  v1::ProbeReply reply;
  const absl::Status answer =
      FromGrpc(v1::Cache::Stub(grpc::CreateInsecureChannelFromFd("kvtier", socket.Release()))
                   .Probe(&context, {}, &reply));
  // It has no token, and only the core can tell it so.
  return absl::IsUnauthenticated(answer) ? absl::OkStatus() : answer;
}

}  // namespace kvtier::daemon
