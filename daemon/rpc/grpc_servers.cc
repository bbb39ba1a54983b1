// Each call has a thread of its own, so a worker that stops reading stalls only itself. gRPC's
// callback API would save threads, but in gRPC 1.51 its threads sleep for 100 ms after an idle
// second, which would land in the time to first token.
#include "daemon/rpc/grpc_servers.h"

#include <grpcpp/create_channel_posix.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "absl/strings/str_replace.h"
#include "absl/synchronization/mutex.h"
#include "base/descriptor_socket.h"
#include "base/errors.h"
#include "base/limits.h"
#include "base/runtime_dir.h"
#include "daemon/rpc/admin_calls.h"
#include "kvtier/v1/admin.grpc.pb.h"
#include "kvtier/v1/cache.grpc.pb.h"
#include "proto/grpc_glue.h"

namespace kvtier::daemon {
namespace {

using Context = grpc::ServerContext;

// Idle threads beyond this many exit, and must be created again for later calls.
constexpr int kIdleThreads = 16;

Call CallOf(Driver& driver, Context* context) {
  const auto left = context->deadline() - std::chrono::system_clock::now();
  const Time deadline = left > std::chrono::hours(24) ? Time::max() : Clock::now() + left;
  return {driver, deadline, [context] { return context->IsCancelled(); },
          [context] { context->TryCancel(); }};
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
  CacheService(Driver& driver, bool arena_view) : driver_(driver), arena_view_(arena_view) {}

#define KVTIER_UNARY(Name)                                                                         \
  grpc::Status Name(Context*, const v1::Name##Request* request, v1::Name##Reply* reply) override { \
    return ToGrpc(Serve(driver_, *request, *reply));                                               \
  }
  KVTIER_UNARY(OpenNamespace)
  KVTIER_UNARY(CloseNamespace)
  KVTIER_UNARY(Register)
  KVTIER_UNARY(Unregister)
  KVTIER_UNARY(Probe)
  KVTIER_UNARY(Acquire)
  KVTIER_UNARY(Release)
  KVTIER_UNARY(Cancel)
  KVTIER_UNARY(CloseView)
  KVTIER_UNARY(Report)
#undef KVTIER_UNARY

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
    return Finish(ServePublish(CallOf(driver_, context), ReaderOf(stream), WriterOf(stream), last),
                  stream, last);
  }

  grpc::Status Write(Context* context, grpc::ServerReader<v1::WriteRequest>* stream,
                     v1::PublishResult* reply) override {
    return ToGrpc(ServeWrite(CallOf(driver_, context), ReaderOf(stream), *reply));
  }

 private:
  Driver& driver_;
  const bool arena_view_;
};

class AdminService final : public v1::Admin::Service {
 public:
  AdminService(Driver& driver, Upkeep& upkeep, const DaemonFacts& facts)
      : driver_(driver), upkeep_(upkeep), facts_(facts) {}

  grpc::Status Status(Context* /*context*/, const v1::StatusRequest* /*request*/,
                      v1::StatusReply* reply) override {
    return ToGrpc(ServeStatus(driver_, facts_, *reply));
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

#define KVTIER_UPKEEP(Name, Reply)                                                        \
  grpc::Status Name(Context* context, const v1::Name##Request* request, v1::Reply* reply) \
      override {                                                                          \
    return ToGrpc(Serve(CallOf(driver_, context), upkeep_, *request, *reply));            \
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
  const DaemonFacts& facts_;
};

class Servers final : public GrpcServers {
 public:
  Servers(Driver& driver, Upkeep& upkeep, const DaemonFacts& facts)
      : cache_(driver, facts.config.arena_view), admin_(driver, upkeep, facts) {}

  ~Servers() override {
    for (const auto& server : servers_) server->Shutdown(std::chrono::system_clock::now());
  }

  absl::Status Listen(const std::string& runtime_dir) {
    KVTIER_RETURN_IF_ERROR(Listen(cache_, v1::Cache::service_full_name(),
                                  SocketPath(runtime_dir, kCacheSocket), 0660));
    return Listen(admin_, v1::Admin::service_full_name(), SocketPath(runtime_dir, kAdminSocket),
                  0600);
  }

  void ReportStopping() override {
    for (const auto& server : servers_) server->GetHealthCheckService()->Shutdown();
  }

 private:
  absl::Status Listen(grpc::Service& service, const char* name, const std::string& path,
                      mode_t mode) {
    grpc::ServerBuilder builder;
    builder.AddListeningPort("unix:" + absl::StrReplaceAll(path, {{"%", "%25"}}),
                             grpc::InsecureServerCredentials());
    builder.RegisterService(&service);
    builder.SetMaxReceiveMessageSize(static_cast<int>(kMaxMessageBytes.count()));
    builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, kIdleThreads);
    builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
    std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
    if (!server) return Error(Code::kUnavailable, "cannot listen on {}", path);
    server->GetHealthCheckService()->SetServingStatus(name, true);
    servers_.push_back(std::move(server));
    return chmod(path.c_str(), mode) == 0 ? absl::OkStatus()
                                          : SystemError(errno, "cannot set the mode of {}", path);
  }

  CacheService cache_;
  AdminService admin_;
  std::vector<std::unique_ptr<grpc::Server>> servers_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServers>> GrpcServers::Start(Driver& driver, Upkeep& upkeep,
                                                                const DaemonFacts& facts) {
  // Debian's Abseil otherwise updates a lock graph, under one global lock, for each of gRPC's
  // mutexes.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  KeepGrpcRunning();
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  auto servers = std::make_unique<Servers>(driver, upkeep, facts);
  KVTIER_RETURN_IF_ERROR(servers->Listen(facts.config.runtime_dir));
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
