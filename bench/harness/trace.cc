#include "bench/harness/trace.h"

#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/limits.h"
#include "base/sha256.h"

namespace kvtier::bench {
namespace {

using nlohmann::json;

// The parser skips it too, but a line that holds nothing else is blank.
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr uint64_t kLargestExact = uint64_t{1} << 53;

// Data frames write whole numbers as 512.0. A negative integer, as signed hashes are, wraps around.
std::optional<uint64_t> WholeNumber(const json& value) {
  if (value.is_number_integer()) return value.get<uint64_t>();
  const double number = value.is_number() ? value.get<double>() : -1;
  if (number < 0 || number >= kLargestExact || number != std::floor(number)) return std::nullopt;
  return static_cast<uint64_t>(number);
}

// Turns timestamps into times since the first. A request without one comes a second after the last.
class Timeline {
 public:
  explicit Timeline(Duration unit) : unit_(Seconds(unit)) {}

  absl::StatusOr<Duration> Place(const json& timestamp) {
    if (timestamp.is_null())
      return latest_.emplace(latest_ ? *latest_ + std::chrono::seconds(1) : Duration());
    if (!timestamp.is_number())
      return Invalid("timestamp is a {}, not a number", timestamp.type_name());
    const double seconds = timestamp.get<double>() * unit_;
    if (!origin_) origin_ = seconds - Seconds(latest_.value_or(Duration()));
    if (std::abs(seconds - *origin_) > Seconds(kLongestTrace))
      return Invalid(
          "timestamp is more than ten years from the first; set --time-unit to the trace's");
    latest_ = std::max(latest_.value_or(Duration()), FromSeconds(seconds - *origin_));
    return *latest_;
  }

 private:
  static constexpr std::chrono::hours kLongestTrace{24 * 3653};

  const double unit_;
  std::optional<double> origin_;
  std::optional<Duration> latest_;
};

// Gathers the fields that `kvtier record` adds to Mooncake's.
class RecordedFields {
 public:
  explicit RecordedFields(std::optional<Tokens> block) : block_(block) {}

  // Returns the line's model.
  absl::StatusOr<uint32_t> Read(json& line) {
    KVTIER_RETURN_IF_ERROR(ReadBlock(line));
    KVTIER_ASSIGN_OR_RETURN(const double name, Number(line, "kvtier_namespace", 0, kLargestExact));
    const uint32_t model = numbers_.try_emplace(name, numbers_.size()).first->second;
    if (model >= kMaxNamespaces)
      return Invalid("the trace has more than {} namespaces, which is the limit", kMaxNamespaces);
    models_.resize(numbers_.size());
    ModelCosts& costs = models_[model];
    KVTIER_ASSIGN_OR_RETURN(const double bytes,
                            Number(line, "bytes_per_token", 1, kMaxSegmentBytes.count()));
    if (bytes > 0) costs.per_token = Bytes(std::llround(bytes));
    for (const auto& [field, cost] : {std::pair{"prefill_us", &costs.prefill_per_token},
                                      {"prefill_us_at_32k", &costs.prefill_at_32k}}) {
      KVTIER_ASSIGN_OR_RETURN(const double us, Number(line, field, 0.001, 3.6e9));
      if (us > 0) *cost = FromSeconds(us / 1e6);
    }
    return model;
  }

  Tokens block() const { return *block_; }
  TraceFacts facts() const { return {block(), models_}; }

 private:
  // Zero for a field that the line lacks.
  static absl::StatusOr<double> Number(json& line, const char* field, double least, double most) {
    const json& value = line[field];
    if (value.is_null()) return 0.0;
    if (!value.is_number()) return Invalid("{} is a {}, not a number", field, value.type_name());
    const auto number = value.get<double>();
    if (number >= least && number <= most) return number;
    return Invalid("{} is {}; it must be {} to {}", field, number, least, most);
  }

  absl::Status ReadBlock(json& line) {
    KVTIER_ASSIGN_OR_RETURN(const double tokens,
                            Number(line, "block_tokens", 1, kMaxTokensPerSegment.count()));
    if (!block_) block_ = tokens == 0 ? kTraceBlock : Tokens(std::llround(tokens));
    if (tokens == 0 || tokens == static_cast<double>(block_->count())) return absl::OkStatus();
    return Invalid(
        "block_tokens is {}, but --block-tokens or the first line makes it {}; a trace has one "
        "block size",
        tokens, block_->count());
  }

  std::optional<Tokens> block_;
  std::map<double, uint32_t> numbers_;
  std::vector<ModelCosts> models_;
};

absl::StatusOr<TraceRequest> ParseRequest(const std::string& line, RecordedFields& recorded,
                                          Timeline& timeline) {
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
  KVTIER_ASSIGN_OR_RETURN(request.time, timeline.Place(object["timestamp"]));
  request.output = Tokens(WholeNumber(object["output_length"]).value_or(0));
  KVTIER_ASSIGN_OR_RETURN(request.model, recorded.Read(object));
  const Tokens block = recorded.block();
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

absl::StatusOr<Trace> ReadTrace(std::istream& in, const TraceOptions& options, TraceFacts* facts) {
  Trace trace;
  RecordedFields recorded(options.block);
  Timeline timeline(options.time_unit);
  std::string line;
  for (size_t number = 1; trace.size() < options.most_requests && std::getline(in, line);
       ++number) {
    if (line.starts_with(kByteOrderMark)) line.erase(0, kByteOrderMark.size());
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    absl::StatusOr<TraceRequest> request = ParseRequest(line, recorded, timeline);
    if (!request.ok()) return Within(fmt::format("line {}", number), request.status());
    trace.push_back(*std::move(request));
  }
  if (in.bad()) return SystemError(errno, "cannot read it");
  if (trace.empty()) return Invalid("it has no requests");
  if (facts != nullptr) *facts = recorded.facts();
  return trace;
}

absl::StatusOr<Trace> ReadTraceFile(const std::string& path, const TraceOptions& options,
                                    TraceFacts* facts) {
  std::ifstream file;
  if (path != "-") file.open(path);
  if (!file) return SystemError(errno, "cannot open {}", path);
  absl::StatusOr<Trace> trace = ReadTrace(path == "-" ? std::cin : file, options, facts);
  if (!trace.ok()) return Within(path == "-" ? "standard input" : path, trace.status());
  return trace;
}

void WriteTrace(const Trace& trace, std::ostream& out) {
  for (const TraceRequest& request : trace) {
    out << json{{"timestamp", std::chrono::round<std::chrono::milliseconds>(request.time).count()},
                {"input_length", request.input.count()},
                {"output_length", request.output.count()},
                {"hash_ids", request.ids}}
        << '\n';
  }
}

KeyChain KeysOf(const TraceRequest& request) {
  KeyChain chain;
  Digest key = request.model == 0 ? Digest{} : FieldHasher().Add("model", request.model).Finish();
  for (const uint64_t id : request.ids) {
    key = FieldHasher().Add("parent", AsText(key)).Add("id", id).Finish();
    chain.packed += AsText(key);
  }
  return chain;
}

void HitTokens::Add(const Hit& hit, uint32_t restored, Tokens block) {
  for (const TierRun& run : hit.tiers) {
    const uint32_t counted = std::min(run.positions, restored);
    (*this)[run.tier] += block * counted;
    restored -= counted;
  }
}

Tokens HitTokens::total() const {
  Tokens total;
  for (const Tier tier : kTiers) total += (*this)[tier];
  return total;
}

std::map<std::string, uint64_t> HitTokens::ByTierName() const {
  std::map<std::string, uint64_t> named;
  for (const Tier tier : kTiers) named.emplace(Name(tier), (*this)[tier].count());
  return named;
}

}  // namespace kvtier::bench
