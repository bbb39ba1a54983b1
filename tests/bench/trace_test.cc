#include "bench/harness/trace.h"

#include <sstream>

#include "bench/harness/payload.h"
#include "tests/support/checks.h"

namespace kvtier::bench {
namespace {

absl::StatusOr<Trace> Read(const std::string& text, const TraceOptions& options = {}) {
  std::istringstream in(text);
  return ReadTrace(in, options);
}

TEST_CASE("a trace is read as people save it and only whole blocks count") {
  const std::string first = R"({"timestamp": 0, "input_length": 1100, "hash_ids": [7, 8, 9]})";
  const std::string second = R"({"hash_ids": [7.0], "input_length": 512.0, "note": "extra"})";
  const Trace expected = {{Tokens(1100), {7, 8}}, {Tokens(512), {7}, std::chrono::seconds(1)}};
  CHECK(Must(Read(first + "\n" + second + "\n")) == expected);
  CHECK(Must(Read("\xEF\xBB\xBF" + first + "\r\n\r\n  \n" + second)) == expected);
  CHECK(Must(Read(first + "\nnot read", {.most_requests = 1})).size() == 1);
}

TEST_CASE("timestamps count from the first in their unit and never go back") {
  std::string text = "\xEF\xBB\xBF\r\n";
  for (const char* time : {"1700000000.5", "1700000002", "1700000001"})
    text += fmt::format("{{\"timestamp\": {}, \"input_length\": 0, \"hash_ids\": []}}\n", time);
  const Trace trace = Must(Read(text, {.time_unit = std::chrono::seconds(1)}));
  CHECK(trace[0].time == Duration());
  CHECK(trace[1].time == std::chrono::milliseconds(1500));
  CHECK(trace[2].time == trace[1].time);
  CHECK_THAT(Read(text + R"({"timestamp": 1e15, "input_length": 0, "hash_ids": []})").status(),
             IsError(Code::kInvalidArgument, "line 5", "--time-unit"));
}

TEST_CASE("a recorded trace gives its block size and each namespace's latest costs") {
  using std::chrono::microseconds;
  const std::string text =
      R"({"input_length": 20, "hash_ids": [0, 1], "block_tokens": 16, "kvtier_namespace": 7})"
      "\n"
      R"({"input_length": 16, "hash_ids": [2], "kvtier_namespace": 3, "bytes_per_token": 64.0})"
      "\n"
      R"({"input_length": 16, "hash_ids": [0], "kvtier_namespace": 7, "bytes_per_token": 1024,)"
      R"( "prefill_us": 30, "prefill_us_at_32k": 90})";
  std::istringstream in(text);
  TraceFacts facts;
  const Trace trace = Must(ReadTrace(in, {}, &facts));
  CHECK(facts.block == Tokens(16));
  CHECK(facts.models ==
        std::vector<ModelCosts>{{KiB(1), microseconds(30), microseconds(90)}, {Bytes(64)}});
  CHECK(TailOf(trace[0], facts.block) == Tokens(4));
  CHECK(trace[1].model == 1);
  CHECK(trace[2].model == 0);
  CHECK_THAT(Read(text, {.block = Tokens(256)}).status(),
             IsError(Code::kInvalidArgument, "line 1", "block_tokens is 16", "256"));
}

TEST_CASE("a bad trace is refused by line and cause") {
  const auto [line, cause] = GENERATE(table<std::string, std::string>({
      {R"({"input_length": 512,)", "invalid JSON"},
      {"[1, 2]", "JSON array"},
      {R"({"timestamp": "noon", "input_length": 0, "hash_ids": []})", "timestamp"},
      {R"({"hash_ids": [1]})", "input_length"},
      {R"({"input_length": -512, "hash_ids": [1]})", "input_length"},
      {R"({"input_length": 512})", "hash_ids"},
      {R"({"input_length": 512, "hash_ids": ["a"]})", "hash_ids[0]"},
      {R"({"input_length": 64, "hash_ids": [1, 2, 3, 4]})", "--block-tokens"},
      {R"({"input_length": 0, "hash_ids": [], "bytes_per_token": "2KiB"})", "bytes_per_token"},
      {R"({"input_length": 0, "hash_ids": [], "prefill_us": -1})", "prefill_us is -1"},
  }));
  CHECK_THAT(Read("\n" + line).status(), IsError(Code::kInvalidArgument, "line 2", cause));
}

TEST_CASE("one id under two parents gives two keys") {
  const KeyChain first = KeysOf({.ids = {1, 3}});
  const KeyChain second = KeysOf({.ids = {2, 3}});
  CHECK(KeySpan(first)[1] != KeySpan(second)[1]);
}

TEST_CASE("the payload check sees any wrong byte and any other key") {
  std::vector<std::byte> bytes(37);
  FillPayload("key", 0, bytes);
  CHECK(IsPayload("key", 0, bytes));
  CHECK_FALSE(IsPayload("kez", 0, bytes));
  CHECK_FALSE(IsPayload("key", 1, bytes));
  for (std::byte& byte : bytes) {
    byte ^= std::byte{4};
    CHECK_FALSE(IsPayload("key", 0, bytes));
    byte ^= std::byte{4};
  }
}

}  // namespace
}  // namespace kvtier::bench
