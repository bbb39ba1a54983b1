// The daemon's sockets, under clean-up jobs and demanding clients.
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "base/descriptor_socket.h"
#include "base/runtime_dir.h"
#include "tests/support/programs.h"
#include "tests/support/scrape.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

namespace fs = std::filesystem;
using Catch::Contains;

TEST_CASE("sockets that are deleted or replaced are made again and no worker loses its lease") {
  TestDaemon daemon({"--ram", "2MiB"});
  const fs::path run = daemon.runtime_dir();
  const KeyChain keys = ChainNamed(1, 2);
  TestWorker worker(run, KiB(4), 2);
  worker.Publish(keys);
  const Lease lease = worker.client.Acquire(worker.space, keys);
  SECTION("the directory") { fs::rename(run, daemon.dir / "gone"); }
  SECTION("each file") {
    for (const char* name : {"kvtierd.lock", "memory.sock", "cache.sock", "admin.sock"}) {
      WriteFile(daemon.dir / "file", "");
      fs::rename(daemon.dir / "file", run / name);
    }
  }
  REQUIRE(Eventually([&] {
    const std::string log = daemon.process().err();
    return std::ranges::all_of(
        std::array{"kvtierd.lock was", "memory.sock was", "cache.sock was", "admin.sock was"},
        [&](const char* words) { return Contains(words).match(log); });
  }));
  CHECK(TestWorker(run, KiB(4), 2).Restore(keys).valid_length == 2);
  CHECK(worker.Load(lease, keys).valid_length == 2);
  CHECK(RunProgram({"kvtier", "status", "--runtime-dir", run}).code == 0);
  CHECK(fs::status(run / "cache.sock").permissions() == fs::perms{0660});
  CHECK(fs::status(run / "admin.sock").permissions() == fs::perms{0600});
  CheckRefused({"kvtierd", "--runtime-dir", run, "--metrics", "off"}, 1, "held by another");
}

TEST_CASE("a daemon whose directory another has taken fails its health check and takes nothing") {
  TestDaemon daemon({"--ram", "2MiB", "--metrics", "127.0.0.1:0"});
  const std::string url = daemon.Status().metrics_address() + "/healthz";
  daemon.Freeze();
  fs::remove_all(daemon.runtime_dir());
  const auto successor = Must(bench::DaemonProcess::Start(daemon.runtime_dir(), {"--ram", "1MiB"}));
  daemon.Thaw();
  CHECK(Eventually([&] { return Contains("held by another").match(HttpGet(url).out); }));
  CHECK_THAT(HttpGet(url).err, Contains("503"));
  CHECK(daemon.Stop(SIGTERM) == 0);
  const v1::StatusReply status = Must(Must(Admin::Connect(daemon.runtime_dir())).Status());
  CHECK(Bytes(TierIn(status, Tier::kRam).capacity_bytes()) == MiB(1));
}

TEST_CASE("a client may ping as often as it likes") {
  using std::string_literals::operator""s;
  TestDaemon daemon({"--ram", "2MiB"});
  const UniqueFd socket =
      Must(ConnectToDaemon(SocketPath(daemon.runtime_dir(), kCacheSocket), SOCK_STREAM));
  const auto send_bytes = [&](const std::string& bytes) {
    REQUIRE(send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes));
  };
  // HTTP/2's preface with empty settings, and then PING frames, each of which is echoed.
  send_bytes("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"s);
  std::string received;
  for (int number = 0; number < 10; ++number) {
    const std::string payload = fmt::format("ping {:03}", number);
    send_bytes("\0\0\10\6\0\0\0\0\0"s + payload);
    while (received.find(payload) == std::string::npos) {
      REQUIRE(WaitReadable(socket.get(), Clock::now() + std::chrono::seconds(30)));
      std::array<char, 256> piece{};
      const ssize_t size = read(socket.get(), piece.data(), piece.size());
      REQUIRE(size > 0);
      received.append(piece.data(), size);
    }
  }
  CHECK_THAT(received, !Contains("too_many_pings"));
}

TEST_CASE("calls beyond the limit of threads are refused and the daemon goes on") {
  TestDaemon daemon({"--ram", "2MiB"});
  const auto channel =
      Must(client::Channel::Connect(SocketPath(daemon.runtime_dir(), kAdminSocket)));
  std::vector<std::unique_ptr<client::Stream>> open;
  // Reflection answers any message, and keeps a thread until the stream ends.
  v1::StatusRequest answer;
  do {
    REQUIRE(open.size() < 200);
    open.push_back(channel.Open("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
                                Time::max()));
    open.back()->Write(v1::StatusRequest());
  } while (open.back()->Read(answer));
  CHECK(absl::IsResourceExhausted(open.back()->Finish()));
  CHECK(open.size() > 100);
  open.clear();
  CHECK(Eventually([&] { return Must(Admin::Connect(daemon.runtime_dir())).Status().ok(); }));
}

}  // namespace
}  // namespace kvtier
