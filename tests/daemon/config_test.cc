#include "daemon/config.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdlib>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "daemon/machine.h"
#include "storage/ssd/budget.h"
#include "tests/support/programs.h"

namespace kvtier::daemon {
namespace {

absl::StatusOr<Config> Load(const std::string& toml,
                            const std::map<std::string_view, std::string>& flags = {}) {
  const auto dir = Must(bench::TempDir::Create());
  WriteFile(dir / "kvtier.toml", toml);
  std::vector<std::vector<std::string>> values;
  for (const Setting& setting : Settings())
    values.push_back(flags.contains(setting.name) ? std::vector{flags.at(setting.name)}
                                                  : std::vector<std::string>());
  return LoadConfig(values, dir / "kvtier.toml");
}

TEST_CASE("a flag beats the environment which beats the file which beats the default") {
  CHECK(Must(Load("")).ssd.min_free == GiB(1));
  CHECK(Must(Load("min_free = '2MiB'")).ssd.min_free == MiB(2));
  setenv("KVTIER_MIN_FREE", "3MiB", 1);
  CHECK(Must(Load("min_free = '2MiB'")).ssd.min_free == MiB(3));
  CHECK(Must(Load("min_free = '2MiB'", {{"min-free", "4MiB"}})).ssd.min_free == MiB(4));
  unsetenv("KVTIER_MIN_FREE");
}

TEST_CASE("a file is read as people save it") {
  const Config config =
      Must(Load("\xEF\xBB\xBF# cache\r\nssd-dir = ['/var/tmp/kvtier-a', "
                "'/var/tmp/kvtier-b']\r\nmin_free = 0\r\narena_view = "
                "false\r\nmax_segments = 100\r\nmetrics = false"));
  CHECK(config.ssd.directories ==
        std::vector<std::string>{"/var/tmp/kvtier-a", "/var/tmp/kvtier-b"});
  CHECK_FALSE(config.arena_view);
  CHECK(config.max_segments == 100);
  CHECK(config.metrics.empty());
}

TEST_CASE("a bad setting is named with its line and cause") {
  const auto [line, cause] = GENERATE(table<std::string, std::string>(
      {{"rma = '1GiB'", "not a setting; did you mean ram?"},
       {"Log-Levle = 'info'", "did you mean log_level?"},
       {"drain = 5", "did you mean drain_seconds?"},
       {"colour = 'red'", "--help lists them"},
       {"[cache]", "no [sections]"},
       {"ram = 1.5", "like \"8GiB\""},
       {"ssd = false", "like \"8GiB\""},
       {"ssd_dir = ['/a', 5]", "must be a string"},
       {"runtime_dir = true", "must be a string"},
       {"drain_seconds = true", "must be a whole number"},
       {"arena_view = ''", "true or false"},
       {"share_gpu_pool = true", "set --gpu"},
       {"ssd = '1MiB'\nssd_dir = '/var/tmp/kvtier-none'", "at least 4 MiB"},
       {"ram = 1024", "no unit"},
       {"ram = ['1GiB']", "must be a string"},
       {"ram = 1GiB", "Error while parsing"},
       {"ram = '900TiB'", "more than this machine"},
       {"ssd = '8GiB'", "--ssd-dir"},
       {"ssd_dir = '~/cache'", "full path"},
       {"policy = 'fifo'", "not one of lru, benefit"},
       {"metrics = 9477", "127.0.0.1:9477"}}));
  CHECK_THAT(Load("\n" + line).status(), IsError(Code::kInvalidArgument, "kvtier.toml:2", cause));
}

TEST_CASE("a path that was meant otherwise is refused with the right spelling") {
  setenv("SCRATCH", "/var/tmp", 1);
  const auto [path, advice] = GENERATE(table<std::string, std::string>(
      {{"$SCRATCH/kv", R"(like "/var/tmp/kv")"},
       {"${SCRATCH}/kv", R"(like "/var/tmp/kv")"},
       {"%SCRATCH%/kv", R"(like "/var/tmp/kv")"},
       {"/mnt/$NO_SUCH_VARIABLE/kv", "only a shell expands"},
       {"/mnt/nvme*/kv", "only a shell expands"},
       {"/mnt/{a,b}", "only a shell expands"},
       {"/mnt/a,/mnt/b", R"(write ssd_dir = ["/mnt/a", "/mnt/b"])"},
       {"/mnt/a, /mnt/b", R"(write ssd_dir = ["/mnt/a", "/mnt/b"])"},
       {"/mnt/a:/mnt/b", R"(write ssd_dir = ["/mnt/a", "/mnt/b"])"},
       {"/mnt/a;/mnt/b", R"(write ssd_dir = ["/mnt/a", "/mnt/b"])"},
       {"/mnt/a /mnt/b", R"(write ssd_dir = ["/mnt/a", "/mnt/b"])"},
       {R"(["/mnt/a", "/mnt/b"])", R"(write ssd_dir = ["/mnt/a", "/mnt/b"])"},
       {" /mnt/a", R"(write "/mnt/a")"},
       {"/mnt/a ", R"(write "/mnt/a")"},
       {R"("/mnt/a")", R"(write "/mnt/a")"},
       {"file:///mnt/a", "is a URL"},
       {"D:\\kv", "separate with /"},
       {"None", "leave the setting out"},
       {"mnt/kv", "depends on where kvtierd is started"}}));
  CHECK_THAT(Load("ssd_dir = '" + path + "'").status(), IsError(Code::kInvalidArgument, advice));
  const std::string assignment = " = '" + path + "'";
  for (const std::string key : {"runtime_dir", "state_dir"})
    CHECK_THAT(Load(key + assignment).status(), IsError(Code::kInvalidArgument, key));
  unsetenv("SCRATCH");
}

TEST_CASE("a list is spelt as its source needs and an odd name passes once it exists") {
  const auto dir = Must(bench::TempDir::Create());
  CHECK_THAT(Load("", {{"ssd-dir", "/mnt/a,/mnt/b"}}).status(),
             IsError(Code::kInvalidArgument, "write --ssd-dir /mnt/a --ssd-dir /mnt/b"));
  CheckRefused({"/usr/bin/env", "KVTIER_SSD_DIR=/mnt/a,/mnt/b", bench::ProgramPath("kvtierd"),
                "--check-config", "--runtime-dir", dir / "run"},
               2, "write KVTIER_SSD_DIR=/mnt/a:/mnt/b");
  std::filesystem::create_directory(dir / "a,$b");
  for (const std::string& path : {dir / "a,$b/kv", dir / "my disk/kv", std::string("relative/kv")})
    Must(Load("", {{"ssd-dir", path}}));
}

TEST_CASE("directories that must be apart are refused inside each other") {
  const std::string toml =
      GENERATE("ssd_dir = ['/mnt/a', '/mnt/a/']", "ssd_dir = ['/mnt/a/b', '/mnt/a']",
               "ssd_dir = '/mnt/a'\nruntime_dir = '/mnt/a'",
               "ssd_dir = '/mnt/a'\nstate_dir = '/mnt/a/state'",
               "runtime_dir = '/mnt/a'\nstate_dir = '/mnt/a/state'");
  CHECK_THAT(Load(toml).status(), IsError(Code::kInvalidArgument, "/mnt/a"));
}

TEST_CASE("a misspelt variable is refused and an unknown one is named unless it is for others") {
  const auto dir = Must(bench::TempDir::Create());
  const auto check = [&](std::vector<std::string> command) {
    command.insert(command.begin(), "/usr/bin/env");
    command.insert(command.end(), {bench::ProgramPath("kvtierd"), "--check-config", "--quiet",
                                   "--runtime-dir", dir / "run"});
    return command;
  };
  CheckRefused(check({"KVTIER_SSD_DIRS=/mnt/a"}), 2, "did you mean KVTIER_SSD_DIR?");
  CheckRefused(check({"KVTIER_RMA=1GiB"}), 2, "did you mean KVTIER_RAM?");
  CheckRefused(check({"kvtier_ram=1GiB"}), 2, "did you mean KVTIER_RAM?");
  CheckRefused(check({"KVTIER_CONFG=a.toml"}), 2, "did you mean KVTIER_CONFIG?");
  CheckRefused(check({"KVTIER_RAM_SIZE=1GiB"}), 0, "did you mean KVTIER_RAM?");
  CheckRefused(check({"KVTIER_PORT=9477"}), 0, "\"KVTIER_PORT\" is not a setting");
  const Ran ran = RunProgram(
      check({"KVTIER_SERVICE_HOST=10.0.0.1", "KVTIER_SERVICE_PORT=9477",
             "KVTIER_SERVICE_PORT_HTTP=9477", "KVTIER_PORT=tcp://10.0.0.1:9477",
             "KVTIER_PORT_9477_TCP_ADDR=10.0.0.1", "KVTIER_METRICS_PORT=tcp://10.0.0.1:9477",
             "KVTIER_BIN_DIR=/a", "KVTIER_SYSTEM_RUNTIME_DIR=/a"}));
  CHECK(ran.code == 0);
  CHECK(ran.err.empty());
}

TEST_CASE("check-config lists every error and nothing that only follows from one") {
  const auto dir = Must(bench::TempDir::Create());
  std::filesystem::create_directory(dir / "ssd");
  WriteFile(dir / "ssd/thesis.tex", "");
  WriteFile(dir / "kvtier.toml",
            fmt::format("rma = '1GiB'\nmin_free = 1GiB\npolicy = 'benefti'\n"
                        "ssd_writes_per_day = '1TB'\nio_uring = 1.5\nssd_dir = '{}'",
                        dir / "ssd"));
  const Ran ran = RunProgram({"kvtierd", "--check-config", "--config", dir / "kvtier.toml",
                              "--runtime-dir", dir / "run", "--ram", "5"});
  CHECK(ran.code == 2);
  for (const char* words : {"toml:1:", "toml:2:", "toml:3:", "toml:5:", "--ram:", "thesis.tex"})
    CHECK_THAT(ran.err, Catch::Contains(words));
  CHECK_THAT(ran.err, !Catch::Contains("toml:4:"));
}

TEST_CASE("check-config refuses what a start would and lets a running daemon's settings pass") {
  TestDaemon daemon({"--ram", "2MiB", "--ssd", "8MiB", "--metrics", "127.0.0.1:0"});
  const std::string address = daemon.Status().metrics_address();
  std::filesystem::create_directory(daemon.dir / "papers");
  WriteFile(daemon.dir / "papers/thesis.tex", "");
  using Words = std::vector<std::string>;
  for (const auto& [flags, cause] : std::vector<std::pair<Words, std::string>>{
           {{"--ssd-dir", daemon.dir / "ssd"}, "held by another kvtierd"},
           {{"--ssd-dir", daemon.dir / "papers"}, "thesis.tex"},
           {{"--metrics", address}, "port is taken"},
           {{"--gpu", "1GiB"}, "NVIDIA driver"},
           {{"--runtime-dir", daemon.dir / "papers/thesis.tex/run"}, "Not a directory"}}) {
    Words command = {"kvtierd", "--runtime-dir", daemon.dir / "other", "--metrics", "off"};
    command.insert(command.end(), flags.begin(), flags.end());
    CheckRefused(command, 1, cause);
    command.emplace_back("--check-config");
    CheckRefused(command, 1, cause);
  }
  CheckRefused({"kvtierd", "--check-config", "--quiet", "--runtime-dir", daemon.runtime_dir(),
                "--ssd-dir", daemon.dir / "ssd", "--metrics", address},
               0, "a kvtierd is running");
}

TEST_CASE("a disk that has filled up is a warning even for a new store") {
  const auto dir = Must(bench::TempDir::Create());
  const Config config =
      Must(Load(fmt::format("ssd_dir = '{}'\nssd = '8MiB'\nmin_free = '1000TiB'", dir / "ssd")));
  CHECK_THAT(config.warnings.back(), Catch::Contains("turns read-only"));
}

TEST_CASE("an empty mount point and an unwritable state directory are warnings") {
  const auto dir = Must(bench::TempDir::Create());
  std::filesystem::create_directory(dir / "nvme");
  std::filesystem::permissions(dir / "nvme", std::filesystem::perms{0755});
  WriteFile(dir / "file", "");
  const Config config = Must(
      Load("ssd = '900TiB'", {{"ssd-dir", dir / "nvme/kv"}, {"state-dir", dir / "file/state"}}));
  CHECK_THAT(fmt::to_string(fmt::join(config.warnings, "\n")),
             Catch::Contains("waits for a larger disk") && Catch::Contains("clear will fail"));
}

TEST_CASE("the default state directory passes over one that is closed to the user") {
  const auto dir = Must(bench::TempDir::Create());
  std::filesystem::permissions(dir.path(), std::filesystem::perms{0711});
  std::filesystem::create_directory(dir / "closed");
  std::filesystem::permissions(dir / "closed", std::filesystem::perms{0500});
  std::filesystem::copy_file(bench::ProgramPath("kvtierd"), dir / "kvtierd");
  std::filesystem::permissions(dir / "kvtierd", std::filesystem::perms{0755});
  std::filesystem::create_directory(dir / "open");
  std::filesystem::permissions(dir / "open", std::filesystem::perms::all);
  std::vector<std::string> command = {"/usr/bin/env", "XDG_STATE_HOME=" + dir / "closed",
                                      "HOME=" + dir / "open"};
  if (geteuid() == 0) command.insert(command.end(), {"setpriv", "--reuid=65534"});
  command.insert(command.end(),
                 {dir / "kvtierd", "--check-config", "--runtime-dir", dir / "open/run"});
  CHECK_THAT(RunProgram(command).out, Catch::Contains(dir / "open/.local/state/kvtier"));
}

TEST_CASE("check-config shows each value with its source and touches nothing") {
  const auto dir = Must(bench::TempDir::Create());
  const std::string file = dir / "kvtier.toml";
  WriteFile(file, fmt::format("ssd = '0.5g'\nssd_dir = '{}'\nruntime_dir = '{}'\nmin_free = 0",
                              dir / "ssd", dir / "run"));
  std::vector<std::string> check = {"/usr/bin/env",
                                    "KVTIER_ARENA_VIEW=no",
                                    bench::ProgramPath("kvtierd"),
                                    "--check-config",
                                    "--config",
                                    file,
                                    "--ram",
                                    "8 MB"};
  const Ran ran = RunProgram(check);
  CHECK(ran.code == 0);
  const std::vector<std::string> words = absl::StrSplit(ran.out, ' ', absl::SkipEmpty());
  const std::string shown = fmt::to_string(fmt::join(words, " "));
  for (const std::string& line :
       std::vector<std::string>{"ssd = \"512MiB\" # " + file + ":1",
                                "arena_view = false # environment KVTIER_ARENA_VIEW",
                                "ram = \"8MB\" # flag --ram", "drain_seconds = 60 # default"})
    CHECK_THAT(shown, Catch::Contains("\n" + line + "\n"));

  WriteFile(file, fmt::format("ssd_dir = '{}'\nssd = '900TiB'", dir / "ssd"));
  CheckRefused(check, 1, file + ":2: ssd 900 TiB is more than");
  WriteFile(file, fmt::format("ssd_dir = '{}/ssd'", file));
  CheckRefused(check, 1, file + ":1: ssd_dir: " + file + " is not a directory");
  CHECK(std::distance(std::filesystem::directory_iterator(dir.path()), {}) == 1);
}

TEST_CASE("the tightest memory limit is found in either cgroup version") {
  const auto root = Must(bench::TempDir::Create());
  const auto write = [&](const std::string& path, const std::string& content) {
    std::filesystem::create_directories(std::filesystem::path(root / path).parent_path());
    WriteFile(root / path, content + "\n");
  };
  const auto limit = [&] { return CgroupMemoryLimit(root.path()).value_or(MemoryLimit()).size; };
  SECTION("v2") {
    write("proc/self/mountinfo", "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw");
    write("proc/self/cgroup", "0::/a.slice/b.service");
    write("sys/fs/cgroup/a.slice/b.service/memory.max", "max");
    write("sys/fs/cgroup/other.slice/memory.max", "1");
    CHECK_FALSE(CgroupMemoryLimit(root.path()));
    write("sys/fs/cgroup/a.slice/memory.max", "4096");
    CHECK(limit() == KiB(4));
    write("sys/fs/cgroup/a.slice/b.service/memory.high", "2048");
    CHECK(limit() == KiB(2));
  }
  SECTION("v1 in a container") {
    write("proc/self/mountinfo",
          "40 36 0:36 /docker/c /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory");
    write("proc/self/cgroup", "5:cpu,cpuacct:/\n4:memory:/docker/c\n0::/");
    write("sys/fs/cgroup/memory/memory.limit_in_bytes", "8192");
    CHECK(limit() == KiB(8));
  }
}

TEST_CASE("a cgroup's limit lowers the default RAM size and refuses a chosen one") {
  const MemoryLimit limit{MiB(320), "memory.max"};
  Config config = Must(Load(""));
  Must(FitRam(limit, 0, config));
  CHECK(config.ram == MiB(128));
  CHECK_THAT(DescribeConfig(config), Catch::Contains("lowered for the 320 MiB of memory.max"));
  config = Must(Load("ram = '256MiB'"));
  CHECK_THAT(FitRam(limit, 0, config),
             IsError(Code::kInvalidArgument, "kvtier.toml:1", "320 MiB in memory.max"));
}

TEST_CASE("a cgroup's limit covers the metadata and the page tables and the CUDA contexts") {
  const MemoryLimit limit{GiB(1), "memory.max"};
  Config config = Must(Load("ram = '512MiB'"));
  Must(FitRam(limit, 2, config));
  CHECK(config.max_segments == MiB(1024 - 512 - 64 - 1 - 2 * 200) / Bytes(300));
  CHECK(config.gpu.copy == GpuCopy::kAuto);
  Must(FitRam(limit, 3, config));
  CHECK(config.gpu.copy == GpuCopy::kHost);
  config = Must(Load("ram = '512MiB'\ngpu_copy = 'dma'"));
  CHECK_THAT(FitRam(limit, 3, config), IsError(Code::kInvalidArgument, "more than the cgroup's"));
  config = Must(Load("ram = '512MiB'\ngpu_copy = 'host'"));
  Must(FitRam(limit, 3, config));
  config = Must(Load("ram = '512MiB'\nmax_segments = 4000000\ngpu_copy = 'dma'"));
  Must(FitRam(limit, 0, config));  // Tiers of this size cannot hold that many.
  CHECK_THAT(FitRam(limit, 2, config),
             IsError(Code::kInvalidArgument, "kvtier.toml:2", "lower it to"));
}

TEST_CASE("the default SSD budget takes half of a small disk and nothing of a full one") {
  const auto dir = Must(bench::TempDir::Create());
  const auto with_reserve = [&](Bytes reserve) {
    return Must(
        Load(fmt::format("ssd_dir = '{}'\nmin_free = '{}B'", dir / "ssd", reserve.count())));
  };
  const Bytes free(std::filesystem::space(dir.path()).available);
  // Other tests write to the same disk.
  const Bytes budget = with_reserve(free - std::min(free, GiB(4))).ssd.budget;
  CHECK(budget > std::min(free, GiB(4)) / 4);
  CHECK(budget < GiB(3));
  const Config full = with_reserve(free + GiB(100));
  CHECK(full.ssd.directories.empty());
  CHECK_THAT(full.warnings.back(), Catch::Contains("no SSD tier"));
}

TEST_CASE("a default SSD budget keeps a whole store, on a full disk and beyond the default") {
  const auto dir = Must(bench::TempDir::Create());
  const Bytes data = SsdBudget::Divide(MiB(20)).data;
  WriteFile(dir / "kvtier.data", std::string(data.count(), 'x'));
  Config config = Must(Load(fmt::format("ssd_dir = '{}'\nmin_free = '1000TiB'", dir.path())));
  CHECK(config.ssd.budget == MiB(20));
  config.ssd.budget = MiB(8);
  Must(FitSsd(config));
  CHECK(config.ssd.budget == MiB(20));
  CHECK_THAT(config.warnings.back(), Catch::Contains("keeps that size"));
}

TEST_CASE("a budget that was meant for more disks is lowered and an absurd one is refused") {
  const auto dir = Must(bench::TempDir::Create());
  const Bytes disk(std::filesystem::space(dir.path()).capacity);
  const auto load = [&](Bytes budget) {
    return Load(fmt::format("ssd_dir = '{}'\nssd = '{}B'", dir.path(), budget.count()));
  };
  WriteFile(dir / "notes", "");
  CHECK_FALSE(load(disk * 3).ok());  // No store is there that a refusal would keep from serving.
  WriteFile(dir / "kvtier.data", std::string(8192, 'x'));
  const Config config = Must(load(disk * 3));
  CHECK(config.ssd.budget < disk);
  CHECK_THAT(config.warnings.back(), Catch::Contains("the SSD tier takes"));
  CHECK_FALSE(load(disk * 1024).ok());
}

TEST_CASE("an added disk that is too small for its share does not keep a store from starting") {
  const auto dir = Must(bench::TempDir::Create());
  std::filesystem::create_directory(dir / "old");
  WriteFile(dir / "old/kvtier.data", std::string(8192, 'x'));
  const Bytes small(std::filesystem::space("/dev/shm").capacity);
  const Config config =
      Must(Load(fmt::format("ssd_dir = ['{}', '/dev/shm/kvtier-never-made']\nssd = '{}B'",
                            dir / "old", small.count() * 3)));
  CHECK_THAT(fmt::to_string(fmt::join(config.warnings, "\n")),
             Catch::Contains("that store waits for a larger disk"));
}

TEST_CASE("the packaged file shows every setting with its default and marks the live ones") {
  const std::string file = ReadFile(KVTIER_SOURCE_DIR "/deploy/kvtier.toml");
  const std::vector<std::string> paragraphs = absl::StrSplit(file, "\n\n");
  for (const Setting& setting : Settings()) {
    const std::vector<std::string> defaults(setting.is_list ? 0 : 1,
                                            std::string(setting.default_value));
    const std::string line =
        setting.value_name == "DIR"
            ? fmt::format("\n{} = \"/", setting.key())
            : fmt::format("\n#{} = {}\n", setting.key(), setting.Spell(defaults));
    CAPTURE(line);
    const auto found = std::ranges::find_if(paragraphs, [&](const std::string& paragraph) {
      return Catch::Contains(line).match(paragraph + "\n");
    });
    REQUIRE(found != paragraphs.end());
    CHECK(Catch::Contains("(live)").match(*found) == (setting.change == Setting::kLive));
  }
  const auto dir = Must(bench::TempDir::Create());
  const Config config = Must(Load(absl::StrReplaceAll(file, {{"/var/cache/kvtier", dir / "ssd"}})));
  CHECK(config.runtime_dir == "/run/kvtier");
}

TEST_CASE("the manual lists every setting") {
  const std::string manual = ReadFile(KVTIER_SOURCE_DIR "/docs/reference/configuration.md");
  for (const Setting& setting : Settings())
    CHECK_THAT(manual, Catch::Contains(fmt::format("`--{}`", setting.name)));
}

}  // namespace
}  // namespace kvtier::daemon
