#include <filesystem>

#include "tests/support/programs.h"

namespace kvtier {
namespace {

struct DoctorRig {
  // Runs it after the shell commands in `prelude`.
  void Examine(const std::string& settings, const std::string& prelude = "") {
    WriteFile(dir / "kvtier.toml", fmt::format("{}\nssd_dir = '{}'\nssd = '64MiB'\nmin_free = 0\n",
                                               settings, dir / "ssd"));
    const Ran ran = RunProgram({"/bin/sh", "-c", prelude + "\nexec \"$@\"", "sh",
                                bench::ProgramPath("kvtier"), "doctor", "--json", "--config",
                                dir / "kvtier.toml", "--runtime-dir", runtime_dir});
    CAPTURE(ran.out, ran.err);
    code = ran.code;
    const nlohmann::json report = nlohmann::json::parse(ran.out);
    for (const nlohmann::json& check : report["checks"]) {
      lines[check["name"]] =
          fmt::format("{}: {}; {}", check["verdict"].get<std::string>(),
                      check["finding"].get<std::string>(), check["fix"].get<std::string>());
    }
  }

  const bench::TempDir dir = Must(bench::TempDir::Create());
  std::string runtime_dir = dir / "run";
  int code = 0;
  std::map<std::string, std::string> lines;  // By check.
};

using Catch::Contains;
using Catch::StartsWith;

TEST_CASE_METHOD(DoctorRig, "the doctor tries the machine before a first run and leaves no file") {
  Examine("ram = '8MiB'");
  CHECK_THAT(lines["settings"], StartsWith("ok") && Contains("8 MiB of RAM and 64 MiB of SSD"));
  CHECK_THAT(lines["sockets"], StartsWith("ok: no daemon is running"));
  CHECK_THAT(lines["direct I/O"], StartsWith("ok"));
  CHECK_THAT(lines["disk rate"], Contains("GB/s"));
  CHECK(std::distance(std::filesystem::directory_iterator(dir.path()), {}) == 1);
}

TEST_CASE_METHOD(DoctorRig, "the doctor fails on a bad setting and still makes the other checks") {
  Examine("ram = '16'", "ulimit -l 0");
  CHECK(code == 1);
  CHECK_THAT(lines["settings"], StartsWith("fail") && Contains("kvtier.toml:1"));
  CHECK_THAT(lines["lock limit"], StartsWith("warn") && Contains("ulimit -l"));
}

TEST_CASE_METHOD(DoctorRig, "the doctor asks the GPU's driver") {
  const std::string driver =
      fmt::format("export LD_LIBRARY_PATH='{}' CUDA_VISIBLE_DEVICES=0,1 TEST_DEVICE_DIR='{}'",
                  bench::ProgramPath("../test-device"), dir.path());
  Examine("", driver);
  CHECK_THAT(lines["GPUs"], StartsWith("ok: the driver shows 2"));
  Examine("", driver + " TEST_DEVICE_SWITCHES=exclusive");
  CHECK_THAT(lines["GPUs"], StartsWith("warn") && Contains("--compute-mode DEFAULT"));
}

TEST_CASE_METHOD(DoctorRig, "the doctor finds a running daemon") {
  const TestDaemon daemon({"--ram", "8MiB"});
  runtime_dir = daemon.runtime_dir();
  Examine("");
  CHECK_THAT(lines["sockets"], StartsWith("ok: this user's engines can reach"));
  CHECK_THAT(lines["settings"], StartsWith("ok"));
}

TEST_CASE_METHOD(DoctorRig,
                 "the doctor names the fix for a kernel that refuses io_uring or huge pages") {
  // LeakSanitizer cannot run under a tracer.
  Examine("",
          "export ASAN_OPTIONS=detect_leaks=0; set -- strace -f -o /dev/null -e "
          "inject=io_uring_setup,madvise:error=EPERM \"$@\"");
  CHECK_THAT(lines["io_uring"], StartsWith("warn") && Contains("seccomp"));
  // A kernel that gives huge pages unasked needs no madvise.
  if (Contains("[never]").match(ReadFile("/sys/kernel/mm/transparent_hugepage/shmem_enabled")))
    CHECK_THAT(lines["huge pages"], StartsWith("warn") && Contains("shmem_enabled"));
}

}  // namespace
}  // namespace kvtier
