// `kvtier-bench gpu` on the test device: that it passes, and that it fails when it should.
#include <unistd.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "tests/support/checks.h"
#include "tests/support/test_daemon.h"

namespace kvtier {
namespace {

namespace fs = std::filesystem;
using Catch::Contains;
using Catch::StartsWith;
using nlohmann::json;

// A machine of its own. The programs are copies, because the checkout may be closed to other users.
class Machine {
 public:
  Machine() {
    fs::permissions(dir_.path(), fs::perms{0755});
    for (const char* name : {"kvtier-bench", "kvtierd", "../test-device/libcuda.so.1"})
      fs::copy_file(bench::ProgramPath(name), dir_ / fs::path(name).filename().string());
    fs::create_directory(dir_ / "device");
  }

  Ran Run(const std::string& variable, const std::vector<std::string>& flags) const {
    std::vector<std::string> command = {"/usr/bin/env", "LD_LIBRARY_PATH=" + dir_.path(),
                                        "TEST_DEVICE_DIR=" + dir_ / "device", variable};
    command.insert(command.end(), {dir_ / "kvtier-bench", "gpu", "--prefix", "8MiB", "--weights",
                                   "1MiB", "--steps", "3", "--pairs", "1"});
    command.insert(command.end(), flags.begin(), flags.end());
    Ran ran = RunProgram(command);
    CHECK(Survivors().empty());
    return ran;
  }

  json Report(const std::string& switches, const std::string& only, int code,
              const std::string& limit = "300") const {
    const Ran ran = Run("TEST_DEVICE_SWITCHES=" + switches,
                        {"--only", only, "--limit-seconds", limit, "--json"});
    CAPTURE(ran.out, ran.err);
    REQUIRE(ran.code == code);
    return json::parse(ran.out);
  }

 private:
  std::vector<std::string> Survivors() const {
    std::vector<std::string> found;
    for (const auto& process : fs::directory_iterator("/proc")) {
      std::error_code gone;
      const std::string program = fs::read_symlink(process.path() / "exe", gone);
      if (program.starts_with(dir_.path())) found.push_back(program);
    }
    return found;
  }

  const bench::TempDir dir_ = Must(bench::TempDir::Create());
};

std::string Line(const json& report, const std::string& part) {
  const json& found = report.at("parts").at(part);
  return found.at("verdict").get<std::string>() + ": " + found.at("detail").get<std::string>();
}

TEST_CASE("the GPU check passes on every path and times every engine", "[.][bench]") {
  const json report = Machine().Report("", "", 0);
  CHECK(report["stand_in"] == true);
  const bool can_isolate = geteuid() == 0 && RunProgram({"/usr/bin/env", "unshare", "--pid",
                                                         "--ipc", "--fork", "--mount-proc", "true"})
                                                     .code == 0;
  for (const auto& [name, part] : report["parts"].items()) {
    CAPTURE(name, part);
    CHECK(part["verdict"] == (name.starts_with("apart") && !can_isolate ? "not run" : "passed"));
  }
  CHECK_THAT(Line(report, "share-defaults"), StartsWith("passed: direct"));
  CHECK_THAT(Line(report, "share-private"), StartsWith("passed: staged"));
  CHECK_THAT(Line(report, "share-no-gpu"), StartsWith("passed: host"));
  CHECK_THAT(Line(report, "tier-handle"), Contains("GPUs with a pool: 2"));
  if (can_isolate) {
    CHECK_THAT(Line(report, "apart-share-defaults"), StartsWith("passed: staged"));
    CHECK_THAT(Line(report, "apart-share-fd"), StartsWith("passed: direct"));
  }

  std::map<std::string, int> counts;
  for (const json& figure : report["figures"]) {
    CAPTURE(figure);
    ++counts[figure["measure"]];
    const double ratio = figure["ratio"];
    CHECK(ratio == Approx(figure["ours"].get<double>() / figure["baseline"].get<double>()));
    if (figure["measure"] == "restore") CHECK(figure["meets_target"] == (ratio >= 0.9));
    if (figure["measure"] == "neighbour") CHECK(figure["meets_target"] == (ratio <= 1.05));
    if (figure["engine"] == "auto")
      CHECK(figure["path"] == (figure["piece_bytes"] < 32768 ? "staged" : "direct"));
  }
  CHECK(counts ==
        std::map<std::string, int>{
            {"restore", 25}, {"publish", 25}, {"layered", 5}, {"neighbour", 5}, {"tier", 1}});
}

TEST_CASE("the GPU check does not run what a driver cannot do, and never calls that passed",
          "[.][bench]") {
  const std::string machine = GENERATE("wsl2", "exclusive");
  const json report = Machine().Report(machine, "share", 0);
  for (const char* part : {"share-handle", "share-fd", "share-staged"})
    CHECK_THAT(Line(report, part), StartsWith("not run"));
  for (const char* part : {"share-defaults", "share-private", "share-small"})
    CHECK_THAT(Line(report, part), StartsWith("passed: host"));
  CHECK(Machine().Report(machine, "tier", 3)["verdict"] == "no verdict");
}

TEST_CASE("the GPU check finds one missing piece", "[.][bench]") {
  const std::string part = GENERATE("share-fd", "layers-handle", "kill-daemon-host", "speed-dma");
  CHECK_THAT(Line(Machine().Report("lossy", part, 1), part),
             StartsWith("failed") && Contains("wrong bytes"));
}

TEST_CASE("a part of the GPU check that hangs hides no other part", "[.][bench]") {
  const json report = Machine().Report("stall", "share-h", 1, /*limit=*/"5");
  for (const char* part : {"share-handle", "share-host"})
    CHECK(Line(report, part) == "failed: it did not end within 5 s");
}

TEST_CASE("the GPU check's page names the machine, and has no verdict without a GPU",
          "[.][bench]") {
  const Ran ran = Machine().Run("CUDA_VISIBLE_DEVICES=1", {"--only", "neighbour-auto"});
  CHECK(ran.code == 0);
  CHECK_THAT(ran.out, Contains("GPU 0:    test device, sm_80, compute mode default") &&
                          !Contains("GPU 1") && Contains("these speeds mean nothing"));
  const Ran without = Machine().Run("CUDA_VISIBLE_DEVICES=", {});
  CHECK(without.code == 3);
  CHECK_THAT(without.out, Contains("finds no usable GPU") && Contains("Result: no verdict"));
}

}  // namespace
}  // namespace kvtier
