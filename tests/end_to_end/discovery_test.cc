// How a client or a tool that is given no directory finds its daemon.
#include <sys/fsuid.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "base/runtime_dir.h"
#include "tests/support/programs.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

constexpr uid_t kNobody = 65534;

// A machine whose two usual places are temporary directories.
class Places {
 public:
  Places() {
    for (const auto& [name, value] : variables_) {
      if (const char* old = std::getenv(name)) saved_[name] = old;
      setenv(name, value.c_str(), 1);
    }
  }
  ~Places() {
    for (const auto& [name, value] : variables_)
      saved_.contains(name) ? setenv(name, saved_[name].c_str(), 1) : unsetenv(name);
  }

  static bench::DaemonProcess Start(const std::string& place, const std::string& ram) {
    return Must(bench::DaemonProcess::Start(place, {"--ram", ram, "--policy", "lru"}));
  }

  std::vector<std::string> Tool(std::vector<std::string> command) const {
    command.front() = bench::ProgramPath(command.front());
    command.insert(command.begin(), {"/usr/bin/env", "KVTIER_SYSTEM_RUNTIME_DIR=" + system});
    return command;
  }

  const bench::TempDir dir = Must(bench::TempDir::Create());
  const std::string own = dir / "kvtier";
  const std::string system = dir / "system";

 private:
  const std::map<const char*, std::string> variables_ = {{"XDG_RUNTIME_DIR", dir.path()},
                                                         {"KVTIER_SYSTEM_RUNTIME_DIR", system},
                                                         {"KVTIER_RUNTIME_DIR", ""}};
  std::map<const char*, std::string> saved_;
};

TEST_CASE("kvtier finds the user's own daemon while it runs and else the system's") {
  const Places places;
  const auto ram = [&](std::vector<std::string> command) {
    return Bytes(RunForJson(std::move(command))["tiers"][0]["capacity_bytes"].get<uint64_t>());
  };
  std::vector<std::string> status = places.Tool({"kvtier", "status"});
  CheckRefused(status, 1, places.own + " or " + places.system + "; start kvtierd");

  const auto system = Places::Start(places.system, "1MiB");
  CHECK(ram(status) == MiB(1));
  auto own = Places::Start(places.own, "2MiB");
  CHECK(ram(status) == MiB(2));
  CHECK(ram(places.Tool({"kvtier", "status", "--runtime-dir", places.system})) == MiB(1));
  CheckRefused(places.Tool({"kvtier", "clear", "--yes", "--runtime-dir", ""}), 2, "is empty");

  own.process.Signal(SIGKILL);
  own.process.Wait();
  REQUIRE(std::filesystem::exists(SocketPath(places.own, kCacheSocket)));
  CHECK(ram(status) == MiB(1));
  status.insert(status.begin() + 1, "KVTIER_RUNTIME_DIR=" + places.own);
  CheckRefused(status, 1, "no daemon is running at " + places.own + "/admin.sock; start");
}

TEST_CASE("a client that came before any daemon finds the first and stays with it") {
  const Places places;
  const bool own_first = GENERATE(true, false);
  const std::string& first = own_first ? places.own : places.system;
  const KeyChain keys = ChainNamed(1, 2);
  TestWorker worker("", KiB(4), 2);
  const auto absent = IsError(Code::kUnavailable, "no daemon is running", first);
  CHECK_THAT(worker.Publish(keys).status, absent);

  std::optional daemon = Places::Start(first, "1MiB");
  CHECK(worker.Publish(keys).Count(Outcome::kStored) == 2);
  const auto other = Places::Start(own_first ? places.system : places.own, "1MiB");
  daemon.reset();
  CHECK(Eventually([&] { return absent.match(worker.Publish(keys).status); }));
  daemon = Places::Start(first, "1MiB");
  CHECK(worker.Publish(keys).Count(Outcome::kStored) == 2);
  CHECK(Must(other.admin.Status()).workers() == 0);
}

TEST_CASE("a user who is shut out is told to join the group or to use sudo") {
  const Places places;
  const auto system = Places::Start(places.system, "1MiB");
  REQUIRE(chmod(places.system.c_str(), 0) == 0);
  setfsuid(kNobody);  // Root would be let in. For others it does nothing.
  const absl::StatusOr<std::string> found = FindDaemon("");
  const absl::Status worker =
      client::Channel::Connect(SocketPath(places.system, kCacheSocket)).status();
  const absl::Status tool = Admin::Connect("").status();
  setfsuid(geteuid());
  REQUIRE(chmod(places.system.c_str(), 0700) == 0);
  CHECK(Must(found) == places.system);
  CHECK_THAT(worker, IsError(Code::kPermissionDenied, "usermod -aG kvtier", "log in again"));
  CHECK_THAT(tool, IsError(Code::kPermissionDenied, places.system, "with sudo"));
}

}  // namespace
}  // namespace kvtier
