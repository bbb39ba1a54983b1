// kvtier ls and top, and the commands that take --tenant.
#include <fcntl.h>
#include <pty.h>
#include <unistd.h>

#include <csignal>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "tests/support/programs.h"
#include "tests/support/test_worker.h"

namespace kvtier {
namespace {

using Catch::Contains;
using nlohmann::json;

struct ListingRig {
  static constexpr uint64_t kSegmentBytes = 4096;

  TestWorker Join(const std::string& tenant, const std::string& model,
                  const std::string& dtype = "") const {
    return {daemon.runtime_dir(),
            Bytes(kSegmentBytes),
            4,
            {.model = model, .key_dtype = dtype, .tenant = tenant, .shape = {Tokens(16)}}};
  }
  std::vector<std::string> Line(std::vector<std::string> arguments) const {
    arguments.insert(arguments.begin(), {"kvtier", "--runtime-dir", daemon.runtime_dir()});
    return arguments;
  }
  json Json(const std::vector<std::string>& arguments) const { return RunForJson(Line(arguments)); }
  std::string Text(const std::vector<std::string>& arguments) const {
    return RunProgram(Line(arguments)).out;
  }
  json SegmentsOf(const std::string& tenant) const {
    return Json({"ls", "--tenant", tenant})["tenants"].at(0)["ram_bytes"].get<uint64_t>() /
           kSegmentBytes;
  }

  static std::vector<std::string> Lines(const std::string& text) {
    return absl::StrSplit(text, '\n', absl::SkipEmpty());
  }
  // With one space between the cells.
  static std::string Unpadded(std::string text) {
    while (absl::StrReplaceAll({{"  ", " "}}, &text) > 0) {
    }
    return text;
  }

  TestDaemon daemon{{"--ram", "4MiB", "--policy", "lru"}};
};

TEST_CASE_METHOD(ListingRig, "ls sums the namespaces by tenant and model and says why they miss") {
  TestWorker first = Join("a", "llama", "bf16");
  TestWorker drifted = Join("a", "llama", "fp8");
  TestWorker second = Join("a", "qwen");
  TestWorker other = Join("b", "llama");
  first.Publish(ChainNamed(1, 4));
  second.Publish(ChainNamed(2, 2));
  other.Publish(ChainNamed(3, 1));
  first.Restore(ChainNamed(1, 4));
  second.Restore(ChainNamed(2, 4));
  for (int i = 0; i < 2; ++i) drifted.Restore(ChainNamed(1, 4));

  const std::string text = Unpadded(Text({"ls"}));
  CHECK_THAT(text, Contains("\na active 24 KiB 0 B 4 37.5% ") &&
                       Contains("\nllama 20 KiB 0 B 3 33.3% ") &&
                       Contains(" other_namespace key_dtype\n") &&
                       Contains(fmt::format(" {} {} - b llama\n", getpid(), getuid())));
  CHECK_THAT(Text({"status"}),
             Contains("2 tenants") && Contains("Misses: 1 never_seen, 2 other_namespace\n"));

  const json of_tenant = Json({"ls", "--tenant", "a"});
  REQUIRE(of_tenant["tenants"].size() == 1);
  CHECK(
      of_tenant["tenants"][0]["misses"] ==
      json::parse(
          R"([{"reason": "never_seen", "requests": 1}, {"reason": "other_namespace", "requests": 2}])"));
  CHECK(of_tenant["models"][0]["ram_bytes"] == 4 * kSegmentBytes);
  CHECK(of_tenant["workers"].size() == 3);
  const json of_model = Json({"ls", "--model", "qwen"});
  for (const char* part : {"tenants", "models", "namespaces", "workers"})
    CHECK(of_model[part].size() == 1);
  CHECK_THAT(RunProgram(Line({"ls", "--tenant", "A", "--model", "lama"})).err,
             Contains("nothing of tenant \"A\"") && Contains("nothing of \"lama\""));
}

TEST_CASE_METHOD(ListingRig, "no name can break the table or pass for the default tenant") {
  const auto [name, shown, columns] = GENERATE(table<std::string, std::string, size_t>({
      {"(default)", R"x("(default)")x", 11},
      {"-", R"("-")", 3},
      {"\033[2J\r\n\"", R"("\x1b[2J\r\n\"")", 15},
      {"a\u202eb\u009b", R"("a\u202eb\x9b")", 14},
      {"e\u0301", R"("e\u0301")", 9},
      {"研究チーム", "\"研究チーム\"", 12},
      {"x" + std::string(1022, '.') + "z",
       "\"x" + std::string(20, '.') + "\"...\"" + std::string(19, '.') + "z\"", 48},
  }));
  const TestWorker named = Join(name, "m");
  const TestWorker unnamed = Join("", "m");
  const std::vector<std::string> lines = Lines(Text({"ls"}));
  REQUIRE(lines.size() == 11);
  const size_t width = std::max<size_t>(columns, 9) + 2;
  CHECK(lines[0].find("state") == width);
  CHECK_THAT(lines[1], Catch::StartsWith("(default)" + std::string(width - 9, ' ') + "idle"));
  CHECK_THAT(lines[2], Catch::StartsWith(shown + std::string(width - columns, ' ') + "idle"));

  const std::string as_json = Text({"ls", "--json"});
  CHECK(std::ranges::all_of(
      as_json, [](char byte) { return byte == '\n' || (byte >= ' ' && byte <= '~'); }));
  CHECK(json::parse(as_json)["tenants"][1]["name"] == name);
}

TEST_CASE_METHOD(ListingRig,
                 "tenants whose huge names differ only at the end get a short row each") {
  const TestWorker first = Join(std::string(60000, 'x') + "1", "m");
  const TestWorker second = Join(std::string(60000, 'x') + "2", "m");
  const std::vector<std::string> lines = Lines(Text({"ls"}));
  REQUIRE(lines.size() == 11);
  CHECK(lines[1] != lines[2]);
  for (const std::string& line : lines) CHECK(line.size() < 140);
}

TEST_CASE_METHOD(ListingRig, "top counts each request in one frame and goes on through a restart") {
  const bench::Process top = StartProgram(Line({"top", "--json", "--interval-seconds", "1"}));
  const auto requests_shown = [&] {
    const std::string out = top.out();
    uint64_t requests = 0;
    for (const std::string& line : Lines(out.substr(0, out.rfind('\n') + 1))) {
      const json frame = json::parse(line);
      for (const json& tenant : frame["tenants"]) requests += tenant["requests"].get<uint64_t>();
    }
    return requests;
  };
  auto ask = [&, made = uint64_t{0}](TestWorker& worker, int requests) mutable {
    for (int i = 0; i < requests; ++i, ++made) worker.Restore(ChainNamed(1, 1));
    REQUIRE(Eventually([&] { return requests_shown() >= made; }));
    CHECK(requests_shown() == made);
  };
  {
    TestWorker worker = Join("a", "m");
    ask(worker, 2);
    ask(worker, 1);
  }
  daemon.Stop(SIGKILL);
  daemon.Start();
  TestWorker worker = Join("a", "m");
  ask(worker, 5);
  CHECK_THAT(Text({"top", "--frames", "1"}), Contains("req/s") && !Contains("\033"));
}

TEST_CASE_METHOD(ListingRig, "top fits the terminal and sets none of its modes") {
  TestWorker busy = Join("zebra", "m");
  busy.Restore(ChainNamed(1, 1));
  std::vector<Namespace> idle;
  idle.reserve(30);
  for (int i = 0; i < 30; ++i)
    idle.push_back(Must(busy.client.Open(
        {.model = std::string(200, 'm'), .tenant = std::to_string(i), .shape = {Tokens(16)}})));

  const winsize size = GENERATE(winsize{24, 80}, winsize{8, 30});
  std::array<int, 2> ends{};
  std::array<char, 64> terminal{};
  REQUIRE(openpty(ends.data(), &ends[1], terminal.data(), nullptr, &size) == 0);
  const UniqueFd reader(ends[0]);
  const UniqueFd screen(ends[1]);
  REQUIRE(RunProgram({"/bin/sh", "-c",
                      R"(TERM=xterm exec "$0" top --frames 1 --runtime-dir "$1" >"$2")",
                      bench::ProgramPath("kvtier"), daemon.runtime_dir(), terminal.data()})
              .code == 0);
  REQUIRE(fcntl(reader.get(), F_SETFL, O_NONBLOCK) == 0);
  std::string frame;
  REQUIRE(Eventually([&] {
    for (char byte = 0; read(reader.get(), &byte, 1) == 1;) frame += byte;
    return absl::EndsWith(frame, "\033[J");
  }));
  frame = absl::StrReplaceAll(frame, {{"\033[H", ""}, {"\033[K\r", ""}, {"\033[J", ""}});
  CHECK_THAT(frame, !Contains("\033") && Contains(" more)\n") && Contains("hit rate"));
  CHECK(std::ranges::count(frame, '\n') < size.ws_row);
  for (const std::string& line : Lines(frame)) CHECK(line.size() < size.ws_col);
  CHECK_THAT(Lines(frame).at(3), Catch::StartsWith("zebra"));
}

TEST_CASE_METHOD(ListingRig, "clear and prune and pin keep to the tenant that they name") {
  TestWorker named = Join("a", "m");
  TestWorker unnamed = Join("", "m");
  named.Publish(ChainNamed(1, 4));
  unnamed.Publish(ChainNamed(1, 3));
  CHECK(Json({"pin", "--tenant", ""})["segments"] == 3);
  CHECK(Json({"unpin", "--tenant", "a"})["segments"] == 0);
  CHECK(Json({"unpin"})["segments"] == 3);

  CheckRefused(Line({"clear", "--tenant", ""}), 2, "of the default tenant; add --yes");
  CHECK_THAT(RunProgram(Line({"clear", "--tenant", "(default)", "--yes"})).err,
             Contains("--tenant \"\""));
  CHECK(SegmentsOf("") == 3);
  CHECK(Json({"prune", "--tenant", "a", "--to", "8KiB", "--yes"})["segments"] == 2);
  Json(GENERATE(values<std::vector<std::string>>(
      {{"clear", "--tenant=", "--yes"},
       {"prune", "--tenant", "", "--idle-seconds", "0", "--yes"}})));
  CHECK(SegmentsOf("") == 0);
  CHECK(SegmentsOf("a") == 2);
}

TEST_CASE_METHOD(ListingRig, "limits changes only what it is given and asks before it evicts") {
  TestWorker worker = Join("a", "m");
  worker.Publish(ChainNamed(1, 4));
  Json({"limits", "--tenant", "a", "--weight", "3", "--ram-reserve", "4KiB", "--ram-limit",
        "1 MiB"});
  CHECK_THAT(Unpadded(Text({"limits", "--tenant", "a"})),
             Contains("\na 3 4 KiB 1 MiB 0 B none no\n"));
  CheckRefused(Line({"limits", "--tenant", "a", "--ram-limit", "8KiB"}), 2,
               "evicts 8 KiB from RAM");
  Json({"limits", "--tenant", "a", "--ram-limit", "8KiB", "--yes"});
  CHECK(Eventually([&] { return SegmentsOf("a") == 2; }));
  CHECK(Json({"limits", "--tenant", "a", "--ram-limit", "None"})["ram"] ==
        json{{"reserve_bytes", 4096}, {"limit_bytes", nullptr}});
  CHECK_THAT(Unpadded(Text({"ls"})), Contains("\na 3 4 KiB none 0 B none no\n"));

  CheckRefused(Line({"limits", "--weight", "2"}), 2, "--weight needs --tenant");
  CheckRefused(Line({"limits", "--tenant", "a", "--ssd", "1GiB"}), 2, "--ssd-limit");
  CheckRefused(Line({"limits", "--tenant", "a", "--ram-limit", "8"}), 2, "no unit");
}

}  // namespace
}  // namespace kvtier
