#include "bench/gate/metrics.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "absl/strings/ascii.h"
#include "bench/harness/statistics.h"

namespace kvtier::bench::gate {
namespace {

using In = const CompleteRun&;

constexpr double kMillion = 1e6;

double Real(uint64_t count) { return static_cast<double>(count); }

std::vector<double> Milliseconds(In in, uint64_t RequestSample::*member) {
  std::vector<double> values;
  for (const RequestSample& request : in.timed().requests)
    values.push_back(Real(request.*member) / 1000);
  return values;
}

std::vector<double> DecodeEvents(In in) {
  std::vector<double> values;
  for (const uint64_t time : in.timed().decode_us) values.push_back(Real(time) / 1000);
  return values;
}

double Sum(const auto& items, const auto& part) {
  double sum = 0;
  for (const auto& item : items) sum += static_cast<double>(std::invoke(part, item));
  return sum;
}

double OutputRate(In in, double requests) {
  return requests * Real(in.cell.output.count()) / (Real(in.timed().wall_us) / kMillion);
}

double Goodput(In in) {
  return OutputRate(in, Sum(in.timed().requests, [&](const RequestSample& request) {
                      return Real(request.ttft_us) <= in.plan.good_ttft_ms * 1000 &&
                             Real(request.tpot_us) <= in.plan.good_tpot_ms * 1000;
                    }));
}

// Tokens, bytes and the cache's own times are real even where the engine is modelled.
Metric OfCache(std::string name, std::string label, std::string unit,
               std::function<double(In)> value) {
  return {.name = std::move(name),
          .label = std::move(label),
          .unit = std::move(unit),
          .value = std::move(value),
          .times_engine = false};
}

void AddLatency(std::vector<Metric>& metrics, const std::string& name, const std::string& label,
                const std::function<std::vector<double>(In)>& samples, bool of_decode_events) {
  for (const uint64_t percent : {50, 95, 99}) {
    metrics.push_back({fmt::format("{}_p{}", name, percent), fmt::format("{} p{}", label, percent),
                       "ms", [=](In in) { return Quantile(samples(in), Real(percent) / 100); },
                       Better::kLower, 100 / (100 - percent), of_decode_events});
  }
}

void AddTokens(std::vector<Metric>& metrics) {
  const auto restored = [](In in) {
    return Sum(in.timed().requests, &RequestSample::restored_tokens);
  };
  metrics.push_back(OfCache("restored_tokens", "Restored", "tokens", restored));
  metrics.push_back(OfCache("suffix_tokens", "Suffix, computed", "tokens", [=](In in) {
    return Sum(in.timed().requests, &RequestSample::prompt_tokens) - restored(in);
  }));
  for (const Tier tier : kTiers) {
    const std::string name(Name(tier));
    metrics.push_back(OfCache(
        name + "_hit_tokens", "Hits in " + absl::AsciiStrToUpper(name), "tokens", [=](In in) {
          return Sum(in.timed().requests,
                     [=](const RequestSample& request) { return request.hit_tokens[Index(tier)]; });
        }));
  }
}

void AddFootprint(std::vector<Metric>& metrics) {
  const auto counter = [](uint64_t Counters::*member, double unit) {
    return
        [=](In in) { return in.run.arm == Arm::kCold ? NAN : Real(in.run.daemon.*member) / unit; };
  };
  const double mebibyte = Real(MiB(1).count());
  metrics.insert(
      metrics.end(),
      {OfCache("daemon_cpu", "Daemon's CPU time", "s", counter(&Counters::cpu_us, kMillion)),
       {"worker_cpu", "Worker's CPU time", "s",
        [](In in) { return Sum(in.run.batches, &Batch::cpu_us) / kMillion; }},
       {"device_utilisation", "Engine's device busy", "%",
        [](In in) {
          return in.timed().device_busy_us < 0 ? NAN
                                               : 100 * Sum(in.run.batches, &Batch::device_busy_us) /
                                                     Sum(in.run.batches, &Batch::wall_us);
        }},
       {"ssd_utilisation", "SSD busy", "%",
        [](In in) { return 100 * Real(in.run.daemon.ssd_busy_us) / Real(in.run.daemon.wall_us); }},
       OfCache("ram_written_bytes", "Written to RAM", "MiB",
               counter(&Counters::ram_written_bytes, mebibyte)),
       OfCache("ssd_written_bytes", "Written to the SSD", "MiB",
               counter(&Counters::ssd_written_bytes, mebibyte)),
       OfCache("ssd_read_bytes", "Read from the SSD", "MiB",
               counter(&Counters::ssd_read_bytes, mebibyte)),
       OfCache("ssd_used_bytes", "On the SSD at the end", "MiB",
               counter(&Counters::ssd_used_bytes, mebibyte))});
}

std::vector<Metric> MakeMetrics() {
  const auto ttft = [](In in) { return Milliseconds(in, &RequestSample::ttft_us); };
  std::vector<Metric> metrics = {
      {"ttft_mean", "Mean TTFT", "ms", [=](In in) { return Mean(ttft(in)); }, Better::kLower}};
  AddLatency(metrics, "ttft", "TTFT", ttft, false);
  AddLatency(
      metrics, "tpot", "TPOT", [](In in) { return Milliseconds(in, &RequestSample::tpot_us); },
      false);
  AddLatency(metrics, "decode", "Decode event", DecodeEvents, true);
  metrics.push_back({"throughput", "Throughput", "tokens/s",
                     [](In in) { return OutputRate(in, Real(in.timed().requests.size())); },
                     Better::kHigher});
  metrics.push_back({"goodput", "Goodput", "tokens/s", Goodput, Better::kHigher});
  AddTokens(metrics);
  AddFootprint(metrics);
  return metrics;
}

std::vector<Metric> MakePhaseMetrics() {
  const auto in_engine = [](auto of_batch) {
    return [=](In in) { return Sum(in.run.batches, of_batch) / 1000; };
  };
  std::vector<Metric> metrics = {
      {"prefill", "Engine: prefill", "ms", in_engine([](const Batch& batch) {
         return Sum(batch.requests, &RequestSample::prefill_us);
       })},
      {"generate", "Engine: decode steps", "ms",
       in_engine([](const Batch& batch) { return Sum(batch.decode_us, Real); })}};
  for (size_t phase = 0; phase < kPhaseCount; ++phase) {
    const std::string name(Name(static_cast<Phase>(phase)));
    metrics.push_back(OfCache(name, "Cache: " + name, "ms", [=](In in) {
      const auto found = in.run.daemon.phase_us.find(name);
      return found == in.run.daemon.phase_us.end() ? NAN : Real(found->second) / 1000;
    }));
  }
  return metrics;
}

}  // namespace

bool Metric::HasSamples(const CompleteRun& run) const {
  return (of_decode_events ? run.timed().decode_us.size() : run.timed().requests.size()) >=
         least_samples;
}

std::span<const Metric> Metrics() {
  static const std::vector<Metric> kMetrics = MakeMetrics();
  return kMetrics;
}

const Metric& DecodeP99() {
  return *std::find_if(Metrics().begin(), Metrics().end(),
                       [](const Metric& metric) { return metric.name == "decode_p99"; });
}

std::span<const Metric> PhaseMetrics() {
  static const std::vector<Metric> kMetrics = MakePhaseMetrics();
  return kMetrics;
}

std::optional<CompleteRun> FindComplete(const Samples& samples, size_t cell, Arm arm,
                                        uint64_t repeat) {
  const Cell& spec = samples.plan.cells[cell];
  const Run* run = samples.cells[cell].Find(Trial::kTimed, arm, repeat);
  if (run == nullptr || !run->error.empty() || run->batches.size() != 2 ||
      run->batches[0].requests.size() != spec.warmup ||
      run->batches[1].requests.size() != spec.measured_requests()) {
    return std::nullopt;
  }
  return CompleteRun{samples.plan, spec, *run};
}

std::vector<double> ValuesOf(const Samples& samples, size_t cell, Arm arm, const Metric& metric) {
  std::vector<double> values(samples.plan.RepeatsOf(samples.plan.cells[cell], arm), NAN);
  for (size_t repeat = 0; repeat < values.size(); ++repeat) {
    if (const std::optional<CompleteRun> run = FindComplete(samples, cell, arm, repeat))
      values[repeat] = metric.value(*run);
  }
  return values;
}

}  // namespace kvtier::bench::gate
