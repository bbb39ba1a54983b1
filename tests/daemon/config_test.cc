#include "daemon/config.h"

#include <cstdlib>

#include "tests/support/checks.h"
#include "tests/support/test_daemon.h"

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
      Must(Load("\xEF\xBB\xBF# cache\r\nssd-dir = ['/a', '/b']\r\narena_view = "
                "false\r\nmax_segments = 100\r\nmetrics = false"));
  CHECK(config.ssd.directories == std::vector<std::string>{"/a", "/b"});
  CHECK_FALSE(config.arena_view);
  CHECK(config.max_segments == 100);
  CHECK(config.metrics.empty());
}

TEST_CASE("a bad setting is named with its line and cause") {
  const auto [line, cause] =
      GENERATE(table<std::string, std::string>({{"rma = '1GiB'", "not a setting"},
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

TEST_CASE("the manual lists every setting") {
  const std::string manual = ReadFile(KVTIER_SOURCE_DIR "/docs/configuration.md");
  for (const Setting& setting : Settings())
    CHECK_THAT(manual, Catch::Contains(fmt::format("`--{}`", setting.name)));
}

}  // namespace
}  // namespace kvtier::daemon
