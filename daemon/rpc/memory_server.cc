#include "daemon/rpc/memory_server.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <deque>

#include "base/errors.h"
#include "base/limits.h"
#include "daemon/rpc/calls.h"
#include "kvtier/v1/memory.pb.h"

namespace kvtier::daemon {
namespace {

constexpr std::chrono::seconds kRequestTime{5};
constexpr std::chrono::milliseconds kPauseWithoutDescriptors{10};

constexpr int kPollMilliseconds = 250;
constexpr int kPeerPidfd = 77;  // SO_PEERPIDFD, which Debian 12's headers lack.

int OpenProcess(pid_t pid) { return static_cast<int>(syscall(SYS_pidfd_open, pid, 0)); }

// A pidfd works across PID namespaces. Some sandboxes refuse it; a pipe whose other end only this
// process holds then tells the same.
int ExitSignal() {
  static const int signal = [] {
    std::array<int, 2> ends = {OpenProcess(getpid()), -1};
    if (ends[0] < 0) KVTIER_INVARIANT(pipe2(ends.data(), O_CLOEXEC) == 0);
    return ends[0];
  }();
  return signal;
}

struct Connection {
  UniqueFd fd;
  Time expiry;
};

}  // namespace

MemoryServer::MemoryServer(Listener& listener, Driver& driver, bool arena_view)
    : driver_(driver),
      arena_view_(arena_view),
      listener_(listener),
      stop_(eventfd(0, EFD_CLOEXEC)),
      thread_([this] { Run(); }) {
  ExitSignal();
}

absl::Status MemoryServer::Ping(const std::string& path, Time deadline) {
  KVTIER_ASSIGN_OR_RETURN(const UniqueFd socket, ConnectToDaemon(path, SOCK_SEQPACKET));
  v1::MemoryRequest request;
  request.set_action(v1::MEMORY_ACTION_GET_EXIT_SIGNAL);
  KVTIER_RETURN_IF_ERROR(SendPacket(socket.get(), request.SerializeAsString()));
  return ReceivePacket(socket.get(), deadline).status();  // A refusal, for want of a token.
}

MemoryServer::~MemoryServer() {
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void MemoryServer::Run() {
  NameThisThread("kvtier-memory");
  std::deque<Connection> waiting;
  while (true) {
    std::vector<pollfd> watched = {{stop_.get(), POLLIN}, {listener_.fd(), POLLIN}};
    for (const Connection& connection : waiting) watched.push_back({connection.fd.get(), POLLIN});
    for (const Watched& worker : workers_) watched.push_back({worker.process.get(), POLLIN});
    poll(watched.data(), watched.size(), watched.size() == 2 ? -1 : kPollMilliseconds);
    if (watched[0].revents != 0) return;

    for (size_t i = 0; i < workers_.size(); ++i) {
      if (watched[2 + waiting.size() + i].revents == 0) continue;
      if (const auto worker = std::exchange(workers_[i].worker, {}).lock())
        worker->streams.InterruptAll();
    }
    std::erase_if(workers_, [](const Watched& worker) { return worker.worker.expired(); });

    for (size_t i = 0; i < waiting.size(); ++i) {
      if (watched[i + 2].revents == 0) continue;
      Serve(waiting[i].fd.get());
      waiting[i].expiry = Time::min();
    }
    std::erase_if(waiting, [now = Clock::now()](const Connection& connection) {
      return connection.expiry < now;
    });

    if (watched[1].revents == 0) continue;
    if (waiting.size() >= kMaxWorkers) waiting.pop_front();
    if (UniqueFd fd = listener_.Accept(); fd.valid()) {
      waiting.push_back({std::move(fd), Clock::now() + kRequestTime});
    } else {
      std::this_thread::sleep_for(kPauseWithoutDescriptors);
    }
  }
}

// Before Linux 6.5, a process in a PID namespace that is hidden from this one cannot be watched.
void MemoryServer::WatchPeer(int connection, const std::shared_ptr<Worker>& worker) {
  if (std::ranges::any_of(workers_,
                          [&](const Watched& known) { return known.worker.lock() == worker; }))
    return;
  int process = -1;
  socklen_t size = sizeof process;
  if (getsockopt(connection, SOL_SOCKET, kPeerPidfd, &process, &size) == 0)
    return workers_.push_back({UniqueFd(process), worker});
  ucred peer{};
  size = sizeof peer;
  if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 || peer.pid <= 0) return;
  workers_.push_back({UniqueFd(OpenProcess(peer.pid)), worker});
}

void MemoryServer::Serve(int connection) {
  const absl::StatusOr<Answer> answer = AnswerTo(connection);
  v1::MemoryReply reply;
  reply.set_code(static_cast<int>(answer.status().code()));
  // Never empty, because an empty packet reads like a closed connection.
  reply.set_message(answer.ok() ? "OK" : std::string(Message(answer.status())));
  if (answer.ok()) reply.set_descriptor_id(answer->descriptor_id);
  SendPacket(connection, reply.SerializeAsString(), answer.ok() ? answer->fd : -1).IgnoreError();
}

absl::StatusOr<MemoryServer::Answer> MemoryServer::AnswerTo(int connection) {
  KVTIER_ASSIGN_OR_RETURN(Packet packet, ReceivePacket(connection, Clock::now()));
  v1::MemoryRequest request;
  if (!request.ParseFromString(packet.bytes)) return Invalid("the packet is not a MemoryRequest");
  KVTIER_RETURN_IF_ERROR(
      driver_.CheckCaller(request.worker_token(), [&] { return Peer::Of(connection); }));
  KVTIER_ASSIGN_OR_RETURN(const auto worker, driver_.FindWorker(request.worker_token()));
  WatchPeer(connection, worker);
  switch (request.action()) {
    case v1::MEMORY_ACTION_GIVE_BUFFER: {
      KVTIER_ASSIGN_OR_RETURN(const DescriptorId id,
                              worker->regions.AddDescriptor(std::move(packet.fd)));
      return Answer{.descriptor_id = static_cast<uint64_t>(id)};
    }
    case v1::MEMORY_ACTION_GET_ARENA:
      if (!arena_view_) return ArenaViewIsOff();
      return Answer{.fd = driver_.arena().fd()};
    case v1::MEMORY_ACTION_GET_EXIT_SIGNAL:
      return Answer{.fd = ExitSignal()};
    case v1::MEMORY_ACTION_GET_GPU_POOL: {
      if (!driver_.gpus().shares_pools()) return GpuPoolIsNotShared();
      const GpuPort* port = driver_.gpus().FindPort(request.device());
      if (port == nullptr || !port->pool_id)
        return absl::NotFoundError("device names no GPU that has a pool");
      return Answer{.fd = port->shared_pool.get()};
    }
    default:
      return Invalid("action {} is unknown", static_cast<int>(request.action()));
  }
}

}  // namespace kvtier::daemon
