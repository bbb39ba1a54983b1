// Tenants as an operator sets them up: the file, the commands and the sockets' credentials.
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>

#include "proto/convert.h"
#include "tests/support/programs.h"
#include "tests/support/raw_worker.h"
#include "tests/support/scrape.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

class SharedNode {
 public:
  explicit SharedNode(const std::string& settings) {
    WriteFile(file, settings);
    daemon.emplace(std::vector<std::string>{"--config", file, "--ram", "4MiB", "--ssd", "16MiB",
                                            "--metrics", "127.0.0.1:0"});
  }

  std::vector<std::string> Command(std::vector<std::string> words) const {
    words.insert(words.begin(), "kvtier");
    words.insert(words.end(), {"--runtime-dir", daemon->runtime_dir()});
    return words;
  }
  void Run(const std::vector<std::string>& words) const { RunForJson(Command(words)); }
  void Reload(const std::string& settings) const {
    WriteFile(file, settings);
    Run({"reload"});
  }
  std::unique_ptr<TestWorker> Worker(const std::string& tenant) const {
    return std::make_unique<TestWorker>(daemon->runtime_dir(), KiB(64), 8,
                                        TestWorker::Spec(tenant));
  }
  double Metric(const std::string& name, const std::vector<std::string>& labels) const {
    return Scrape(daemon->Status()).Sum(name, labels);
  }

  const bench::TempDir dir = Must(bench::TempDir::Create());
  const std::string file = dir / "kvtier.toml";
  std::optional<TestDaemon> daemon;
};

// The system calls change this thread alone, unlike the C library's functions.
class ActingAs {
 public:
  ActingAs(uid_t user, gid_t extra_group) : groups_(getgroups(0, nullptr)) {
    REQUIRE(getgroups(groups_.size(), groups_.data()) >= 0);
    REQUIRE(syscall(SYS_setgroups, 1, &extra_group) == 0);
    REQUIRE(syscall(SYS_setresuid, -1, user, -1) == 0);
  }
  ~ActingAs() {
    syscall(SYS_setresuid, -1, 0, -1);
    syscall(SYS_setgroups, groups_.size(), groups_.data());
  }

 private:
  std::vector<gid_t> groups_;
};

absl::Status OpenAs(const RawWorker& worker, const std::string& tenant) {
  v1::OpenNamespaceRequest request;
  ToProto(TestWorker::Spec(tenant), request);
  v1::OpenNamespaceReply reply;
  return worker.Call("OpenNamespace", request, reply);
}

// Every call that names a namespace or a lease must fail with `of_namespace` or PERMISSION_DENIED.
void CheckReachesNothing(const RawWorker& caller, const std::string& token, const v1::Chain& chain,
                         uint64_t lease, Code of_namespace) {
  const auto call = [&](const char* method, auto request, auto reply) {
    request.set_worker_token(token);
    if constexpr (requires { request.mutable_chain(); }) *request.mutable_chain() = chain;
    if constexpr (requires { request.mutable_namespace_id(); })
      request.set_namespace_id(chain.namespace_id());
    if constexpr (requires { request.set_lease(0); }) request.set_lease(lease);
    if constexpr (requires { request.set_sizes_only(true); }) request.set_sizes_only(true);
    return caller.Exchange(method, request, reply).code();
  };
  CHECK(call("Probe", v1::ProbeRequest(), v1::ProbeReply()) == of_namespace);
  CHECK(call("Acquire", v1::AcquireRequest(), v1::AcquireReply()) == of_namespace);
  CHECK(call("Report", v1::ReportRequest(), v1::ReportReply()) == of_namespace);
  CHECK(call("Watch", v1::WatchRequest(), v1::WatchReply()) == of_namespace);
  CHECK(call("Load", v1::LoadRequest(), v1::LoadReply()) == Code::kPermissionDenied);
  CHECK(call("Read", v1::ReadRequest(), v1::ReadReply()) == Code::kPermissionDenied);
  CHECK(call("View", v1::ViewRequest(), v1::ViewReply()) == Code::kPermissionDenied);
  const auto publish = [&](const char* method, auto request, auto reply) {
    request.mutable_begin()->set_worker_token(token);
    *request.mutable_begin()->mutable_chain() = chain;
    return caller.Exchange(method, request, reply).code();
  };
  CHECK(publish("Publish", v1::PublishRequest(), v1::PublishReply()) == of_namespace);
  CHECK(publish("Write", v1::WriteRequest(), v1::PublishResult()) == of_namespace);
}

uint64_t LeaseOf(const RawWorker& worker, KeySpan keys) {
  v1::AcquireRequest request;
  *request.mutable_chain() = worker.ChainOf(keys);
  v1::AcquireReply reply;
  Must(worker.Call("Acquire", request, reply));
  REQUIRE(reply.lease() != 0);
  return reply.lease();
}

TEST_CASE(
    "a binding that is added by a reload cuts a worker off from another tenant, until it is "
    "lifted") {
  const SharedNode node("");
  const KeyChain keys = ChainNamed(1, 4);
  Must(node.Worker("theirs")->Publish(keys).status);
  const auto earlier = node.Worker("theirs");
  REQUIRE(earlier->Restore(keys).valid_length == 4);

  const bool is_bound = GENERATE(true, false);
  node.Reload(is_bound ? fmt::format("[tenants.ours]\ngroups = [{}]", getegid())
                       : fmt::format("[tenants.theirs]\nusers = [{}]", geteuid() + 1));
  CHECK(earlier->Restore(keys).valid_length == 0);
  CHECK(Eventually([&] {
    return absl::IsPermissionDenied(earlier->client.Probe(earlier->space, keys).status);
  }));
  const RawWorker worker(node.daemon->runtime_dir(), "ours");
  CHECK_THAT(OpenAs(worker, "theirs"),
             IsError(Code::kPermissionDenied, is_bound ? "\"ours\"" : "other users"));
  CHECK(OpenAs(worker, "").ok() == !is_bound);
  const auto own = node.Worker("ours");
  Must(own->Publish(keys).status);
  CHECK(own->Restore(keys).valid_length == 4);

  node.Reload("");
  CHECK(Eventually([&] { return earlier->Restore(keys).valid_length == 4; }));
}

TEST_CASE("a bound user reaches nothing of another's tenant, even with that one's tokens") {
  if (geteuid() != 0) {
    WARN("skipped: only root can act as other users");
    return;
  }
  const SharedNode node("[tenants.a]\nusers = [0]\n[tenants.b]\ngroups = [4242]");
  const std::string run = node.daemon->runtime_dir();
  for (const std::string& path : {node.daemon->dir / ".", run})
    REQUIRE(chmod(path.c_str(), 0750) == 0);
  const KeyChain keys = ChainNamed(1, 4);
  Must(node.Worker("a")->Publish(keys).status);
  const RawWorker victim(run, "a");
  const uint64_t lease = LeaseOf(victim, keys);

  const ActingAs stranger(4141, 4242);
  RawWorker caller(run, "b");
  CHECK_THAT(OpenAs(caller, "a"), IsError(Code::kPermissionDenied, "4141", "\"b\""));
  CheckReachesNothing(caller, caller.attached.worker_token(), victim.ChainOf(keys), lease,
                      Code::kNotFound);
  CheckReachesNothing(caller, victim.attached.worker_token(), victim.ChainOf(keys), lease,
                      Code::kPermissionDenied);
  v1::MemoryReply reply;
  CHECK(caller.AskForMemory(v1::MEMORY_ACTION_GET_EXIT_SIGNAL, -1, reply).ok());
  caller.attached = victim.attached;
  CHECK_THAT(caller.AskForMemory(v1::MEMORY_ACTION_GET_EXIT_SIGNAL, -1, reply).status(),
             IsError(Code::kPermissionDenied));
}

TEST_CASE(
    "a tenant's limits follow the file and the command, and a reload undoes only what it changes") {
  const SharedNode node("[tenants.a]\nram_limit = \"1MiB\"\n[tenants.b]\nweight = 2");
  const auto worker = node.Worker("a");
  for (uint32_t name = 0; name < 8; ++name) Must(worker->Publish(ChainNamed(name, 8)).status);
  node.daemon->Flush();
  CHECK(node.Metric("tenant_used_bytes", {"a", "ram"}) == MiB(1).count());

  node.Run({"limits", "--tenant", "a", "--ssd-limit", "2MiB", "--yes"});
  CHECK(Eventually([&] {
    return node.Metric("tenant_used_bytes", {"a", "ssd"}) == MiB(2).count();
  }));
  CheckRefused(node.Command({"limits", "--tenant", "b", "--ram-reserve", "5MiB"}), 1,
               "more than the tier's 4");
  node.Reload("[tenants.a]\nram_limit = \"1MiB\"\n[tenants.b]\nram_reserve = \"2MiB\"");
  CHECK(node.Metric("tenant_limit_bytes", {"a", "ssd"}) == MiB(2).count());
  CHECK(node.Metric("tenant_reserve_bytes", {"b", "ram"}) == MiB(2).count());
  node.Reload("");
  CHECK(node.Metric("tenant_used_bytes", {"(other)", "ssd"}) == MiB(2).count());
}

TEST_CASE(
    "pin, prune and clear touch only the named tenant, and no secret name is logged or scraped") {
  SharedNode node("");
  const auto kept = node.Worker("kept-secret");
  const auto gone = node.Worker("gone-secret");
  const KeyChain keys = ChainNamed(1, 8);
  for (TestWorker* worker : {kept.get(), gone.get()}) Must(worker->Publish(keys).status);
  node.Run({"pin", "--tenant", "gone-secret"});
  CHECK(node.daemon->Status().pinned_bytes() == KiB(512).count());
  node.Run({"clear", "--tenant", "gone-secret", "--yes"});
  CHECK(gone->Restore(keys).valid_length == 0);
  Must(gone->Publish(keys).status);
  node.daemon->Flush();
  node.Run({"prune", "--tenant", "gone-secret", "--to", "128KiB", "--yes"});
  CHECK(node.Metric("tenant_used_bytes", {"ssd"}) == KiB(512 + 128).count());
  CHECK_THAT(Scrape(node.daemon->Status()).text + node.daemon->process().err(),
             !Catch::Contains("secret"));

  node.daemon->Stop(SIGKILL);
  node.daemon->Start();
  CHECK(node.Worker("kept-secret")->Restore(keys).valid_length == 8);
  CHECK(node.Worker("gone-secret")->Restore(keys).valid_length == 2);
}

TEST_CASE(
    "a miss names the field that has drifted, after a restart too, and counts the prompt's tail") {
  SharedNode node("");
  const KeyChain keys = ChainNamed(1, 4);
  NamespaceSpec spec = TestWorker::Spec("a");
  spec.key_dtype = "float16";
  Must(TestWorker(node.daemon->runtime_dir(), KiB(4), 4, spec).Publish(keys).status);
  node.daemon->Stop(SIGTERM);
  node.daemon->Start();

  spec.key_dtype = "bfloat16";
  spec.shape.tensor_parallel = 2;
  TestWorker drifted(node.daemon->runtime_dir(), KiB(4), 4, spec);
  CHECK(drifted.client.Acquire(drifted.space, keys, {.tail = Tokens(9)}).miss() ==
        Miss{MissReason::kOtherNamespace, std::nullopt, {"key_dtype", "tensor_parallel"}});
  Must(drifted.client.Acquire(drifted.space, KeyChain(), {.tail = Tokens(5)}).status());
  CHECK(node.daemon->Status().requested_tokens() == 4 * 16 + 9 + 5);
  CHECK(node.Metric("tenant_misses_total", {"other_namespace"}) == 1);
  const auto stranger = node.Worker("b");
  CHECK(stranger->client.Acquire(stranger->space, keys).miss() == Miss{MissReason::kNeverSeen});
}

TEST_CASE("a mistake in a tenant's table is named with its line") {
  const auto [text, words] = GENERATE(table<std::string, std::string>({
      {"[tenants.a]\nram = \"1GiB\"", ":2: \"ram\" of tenant \"a\": a tenant has weight"},
      {"[tenants.a]\nweight = 0", ":2: \"weight\""},
      {"[tenants.a]\nram_limit = 5", ":2: \"ram_limit\""},
      {"[tenants.a]\nram_limit = \"0\"", "would hold nothing"},
      {"[tenants.a.b]\nweight = 2", "needs quotes"},
      {"[tenants]\nweight = 2", ":2: each tenant needs a table"},
      {"[tenants.a]\nusers = []", "the list is empty"},
      {"[tenants.a]\nusers = \"no such user\"", "there is no user \"no such user\""},
      {"[tenants.a]\nram_reserve = \"2MiB\"\nram_limit = \"1MiB\"", "more than its ram_limit"},
      {"[tenants.a]\nram_reserve = \"3MiB\"\n[tenants.b]\nram_reserve = \"3MiB\"",
       "other reserves"},
      {"[tenants.\"(other)\"]", "the metrics use that name"},
      {"arena_view = true\n[tenants.a]\nusers = [\"root\"]", "no tenant can be bound"},
  }));
  const bench::TempDir dir = Must(bench::TempDir::Create());
  WriteFile(dir / "kvtier.toml", text);
  CheckRefused({"kvtierd", "--config", dir / "kvtier.toml", "--ram", "4MiB", "--check-config"}, 2,
               words);
}

}  // namespace
}  // namespace kvtier
