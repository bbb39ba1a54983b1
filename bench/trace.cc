#include "bench/trace.h"

#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/limits.h"
#include "base/sha256.h"

namespace kvtier::bench {
namespace {

using nlohmann::json;

constexpr uint64_t kLargestExact = uint64_t{1} << 53;

// Data frames write whole numbers as 512.0. A negative integer, as signed hashes are, wraps around.
std::optional<uint64_t> WholeNumber(const json& value) {
  if (value.is_number_integer()) return value.get<uint64_t>();
  const double number = value.is_number() ? value.get<double>() : -1;
  if (number < 0 || number >= kLargestExact || number != std::floor(number)) return std::nullopt;
  return static_cast<uint64_t>(number);
}

absl::StatusOr<TraceRequest> ParseRequest(const std::string& line, Tokens block) {
  json object;
  try {
    object = json::parse(line);
  } catch (const json::parse_error& error) {
    return Invalid(
        "invalid JSON at column {}; a trace is UTF-8 text with one JSON object on each line",
        error.byte);
  } catch (const json::out_of_range&) {
    return Invalid("a number is too large");
  }
  if (!object.is_object())
    return Invalid("it is a JSON {}; a trace has one JSON object on each line", object.type_name());
  const std::optional<uint64_t> tokens = WholeNumber(object["input_length"]);
  if (!tokens || *tokens > kLargestExact)
    return Invalid("input_length is missing or not a whole number of tokens");
  const json& ids = object["hash_ids"];
  if (!ids.is_array()) return Invalid("hash_ids is missing or not a list");

  TraceRequest request{Tokens(*tokens)};
  const uint64_t whole_blocks = request.input / block;
  if (ids.size() != whole_blocks && ids.size() != RoundUp(request.input, block) / block) {
    return Invalid(
        "hash_ids has {} ids for {} tokens, which does not fit blocks of {}; set --block-tokens to "
        "the trace's block size",
        ids.size(), request.input.count(), block.count());
  }
  if (whole_blocks > kMaxKeysPerCall)
    return Invalid("the request has {} blocks; the limit is {}", whole_blocks, kMaxKeysPerCall);
  for (size_t i = 0; i < whole_blocks; ++i) {
    const std::optional<uint64_t> id = WholeNumber(ids[i]);
    if (!id) return Invalid("hash_ids[{}] is not a 64-bit integer", i);
    request.ids.push_back(*id);
  }
  return request;
}

}  // namespace

absl::StatusOr<Trace> ReadTrace(std::istream& in, const TraceOptions& options) {
  Trace trace;
  std::string line;
  for (size_t number = 1; trace.size() < options.most_requests && std::getline(in, line);
       ++number) {
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    absl::StatusOr<TraceRequest> request = ParseRequest(line, options.block);
    if (!request.ok()) return Within(fmt::format("line {}", number), request.status());
    trace.push_back(*std::move(request));
  }
  if (in.bad()) return SystemError(errno, "cannot read it");
  if (trace.empty()) return Invalid("it has no requests");
  return trace;
}

absl::StatusOr<Trace> ReadTraceFile(const std::string& path, const TraceOptions& options) {
  std::ifstream file;
  if (path != "-") file.open(path);
  if (!file) return SystemError(errno, "cannot open {}", path);
  absl::StatusOr<Trace> trace = ReadTrace(path == "-" ? std::cin : file, options);
  if (!trace.ok()) return Within(path == "-" ? "standard input" : path, trace.status());
  return trace;
}

void WriteTrace(const Trace& trace, std::ostream& out) {
  for (const TraceRequest& request : trace) {
    out << json{{"timestamp", 0},
                {"input_length", request.input.count()},
                {"output_length", 0},
                {"hash_ids", request.ids}}
        << '\n';
  }
}

KeyChain KeysOf(const TraceRequest& request) {
  KeyChain chain;
  Digest key{};
  for (const uint64_t id : request.ids) {
    key = FieldHasher().Add("parent", AsText(key)).Add("id", id).Finish();
    chain.packed += AsText(key);
  }
  return chain;
}

}  // namespace kvtier::bench
