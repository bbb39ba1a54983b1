#include "bench/gate/verdict.h"

#include <fmt/format.h>

#include <algorithm>

#include "bench/gate/metrics.h"
#include "bench/harness/statistics.h"

namespace kvtier::bench::gate {
namespace {

// A cell whose ratio may well be over this is not made up for by the others.
constexpr double kSuspect = 1.05;

// Collects one check's objections, and shows the first of the gravest.
class Objections {
 public:
  template <typename... Args>
  void Add(Finding finding, fmt::format_string<Args...> format, Args&&... args) {
    if (finding > worst_) first_ = fmt::format(format, std::forward<Args>(args)...);
    worst_ = std::max(worst_, finding);
    ++count_;
  }

  Check Finish(std::string name, std::string if_none) const {
    if (count_ == 0) return {std::move(name), Finding::kPass, std::move(if_none)};
    return {std::move(name), worst_,
            count_ == 1 ? first_ : fmt::format("{} (and {} more)", first_, count_ - 1)};
  }

 private:
  Finding worst_ = Finding::kPass;
  std::string first_;
  size_t count_ = 0;
};

std::vector<size_t> CellsThatRan(const Samples& samples) {
  std::vector<size_t> ran;
  for (size_t cell = 0; cell < samples.cells.size(); ++cell) {
    if (samples.cells[cell].not_run.empty()) ran.push_back(cell);
  }
  return ran;
}

std::string Where(const CellRecord& cell, const Run& run) {
  if (run.trial != Trial::kTimed) return fmt::format("{}, {} check", cell.name, Name(run.trial));
  return fmt::format("{}, {}, repeat {}", cell.name, Name(run.arm), run.repeat + 1);
}

Check CheckSamples(const Samples& samples) {
  Objections objections;
  size_t complete = 0;
  for (size_t index = 0; index < samples.cells.size(); ++index) {
    const Cell& cell = samples.plan.cells[index];
    const CellRecord& record = samples.cells[index];
    if (!record.not_run.empty()) {
      if (cell.required) {
        objections.Add(Finding::kNoVerdict, "{} is required but did not run: {}", cell.name,
                       record.not_run);
      } else if (!record.in_file) {
        objections.Add(Finding::kNoVerdict, "The samples end before {}", cell.name);
      }
      continue;
    }
    for (const Run& run : record.runs) {
      if (run.error.empty()) continue;
      const bool is_candidates = run.daemon_failed && run.arm == Arm::kCandidate;
      objections.Add(is_candidates ? Finding::kFail : Finding::kNoVerdict, "{}: {}",
                     Where(record, run), run.error);
    }
    const uint64_t events = cell.measured_requests() * (cell.output.count() - 1);
    for (const Arm arm : kArms) {
      for (uint64_t repeat = 0; repeat < samples.plan.RepeatsOf(cell, arm); ++repeat) {
        const std::optional<CompleteRun> run = FindComplete(samples, index, arm, repeat);
        if (run && run->timed().decode_us.size() == events) {
          ++complete;
        } else {
          objections.Add(Finding::kNoVerdict, "{}, {}, repeat {}: samples are missing", cell.name,
                         Name(arm), repeat + 1);
        }
      }
    }
  }
  if (complete == 0) objections.Add(Finding::kNoVerdict, "No cell ran");
  return objections.Finish("Samples",
                           fmt::format("{} complete runs in {} of {} cells", complete,
                                       CellsThatRan(samples).size(), samples.cells.size()));
}

// Compares a run's outputs with those of cold's first, and returns how many it compared.
size_t CompareOutputs(const Samples& samples, size_t cell, const Run& run, Objections& objections) {
  const std::string where = Where(samples.cells[cell], run);
  const std::optional<CompleteRun> cold = FindComplete(samples, cell, Arm::kCold, 0);
  std::vector<std::string_view> expected;
  for (size_t batch = 0; cold && batch < cold->run.batches.size(); ++batch) {
    for (const RequestSample& request : cold->run.batches[batch].requests)
      expected.push_back(request.output);
  }
  size_t compared = 0;
  for (const Batch& batch : run.batches) {
    for (size_t i = 0; i < batch.requests.size(); ++i, ++compared) {
      const size_t request = batch.first + i;
      if (request >= expected.size() || expected[request].empty()) {
        objections.Add(Finding::kNoVerdict, "{}: cold has no output to compare with", where);
        return compared;
      }
      if (batch.requests[i].output == expected[request]) continue;
      objections.Add(Finding::kFail, "{}: the output of request {} differs from {}", where,
                     request + 1,
                     run.arm == Arm::kCold ? "its first, with no cache at all" : "cold's");
      return compared;
    }
  }
  return compared;
}

Check CheckOutputs(const Samples& samples) {
  Objections objections;
  size_t compared = 0;
  for (const size_t cell : CellsThatRan(samples)) {
    for (const Run& run : samples.cells[cell].runs) {
      if (run.trial == Trial::kTimed && run.arm != Arm::kCold)
        compared += CompareOutputs(samples, cell, run, objections);
      if (run.trial == Trial::kTimed && run.arm == Arm::kCold && run.repeat > 0)
        CompareOutputs(samples, cell, run, objections);
    }
  }
  if (compared == 0) objections.Add(Finding::kNoVerdict, "There is no output to compare");
  return objections.Finish("Outputs", fmt::format("All {} are identical to cold's", compared));
}

void CompareCounts(const CompleteRun& in, const std::string& where, Objections& objections) {
  TierTokens hits{};
  Tokens restored;
  for (const Batch& batch : in.run.batches) {
    for (const RequestSample& request : batch.requests) {
      if (!request.fault.empty())
        return objections.Add(Finding::kNoVerdict, "{}: a request met a fault: {}", where,
                              request.fault);
      for (const Tier tier : kTiers) hits[Index(tier)] += request.hit_tokens[Index(tier)];
      // After a full hit, an engine computes the last token again.
      restored += RoundUp(Tokens(request.restored_tokens), in.cell.segment);
    }
  }
  const Counters& daemon = in.run.daemon;
  if (hits != daemon.hit_tokens || restored.count() != daemon.restored_tokens) {
    objections.Add(Finding::kFail,
                   "{}: the worker counted hits of {} tokens (GPU/RAM/SSD) and {} restored, the "
                   "daemon {} and {}",
                   where, fmt::join(hits, "/"), restored.count(), fmt::join(daemon.hit_tokens, "/"),
                   daemon.restored_tokens);
  } else if (hits[Index(Tier::kSsd)] > 0 && daemon.ssd_read_bytes == 0) {
    objections.Add(Finding::kFail, "{}: the SSD had hits but read nothing", where);
  } else if (in.run.arm == Arm::kDiskOff && daemon.ssd_written_bytes + daemon.ssd_read_bytes > 0) {
    objections.Add(Finding::kNoVerdict, "{}: it used an SSD", where);
  }
}

Check CheckTiers(const Samples& samples) {
  Objections objections;
  for (const size_t index : CellsThatRan(samples)) {
    const Cell& cell = samples.plan.cells[index];
    const auto came_from_there = [&](const RequestSample& request) {
      return request.restored_tokens > 0 && request.hit_tokens[Index(cell.expect)] > 0;
    };
    for (const Arm arm : kArmsWithDaemon) {
      uint64_t served = 0;
      for (uint64_t repeat = 0; repeat < cell.repeats; ++repeat) {
        const std::optional<CompleteRun> run = FindComplete(samples, index, arm, repeat);
        if (!run) continue;
        CompareCounts(*run, Where(samples.cells[index], run->run), objections);
        served += std::ranges::any_of(run->timed().requests, came_from_there) ? 1 : 0;
      }
      if (arm == Arm::kDiskOff || 2 * served > cell.repeats) continue;
      objections.Add(Finding::kNoVerdict, "{} expects hits in {}, but {} had them in {} of {} runs",
                     cell.name, Name(cell.expect), Name(arm), served, cell.repeats);
    }
  }
  return objections.Finish("Tiers",
                           "The expected tiers served, and workers' and daemons' counts agree");
}

// The run of a fault check, if it went to its end with a request in each of `steps` batches.
const Run* FaultRun(const Samples& samples, size_t cell, Trial trial, size_t steps,
                    Objections& objections) {
  const CellRecord& record = samples.cells[cell];
  const Run* run = record.Find(trial, Arm::kCandidate);
  if (run == nullptr) {
    objections.Add(Finding::kNoVerdict, "{}: it did not run", record.name);
    return nullptr;
  }
  if (CompareOutputs(samples, cell, *run, objections) == steps && run->error.empty() &&
      run->batches.size() == steps && std::ranges::none_of(run->batches, [](const Batch& batch) {
        return batch.requests.empty();
      })) {
    return run;
  }
  objections.Add(run->daemon_failed ? Finding::kFail : Finding::kNoVerdict, "{}: {}", record.name,
                 run->error.empty() ? "samples are missing" : run->error);
  return nullptr;
}

Check CheckCorruption(const Samples& samples) {
  Objections objections;
  uint64_t damaged = 0;
  for (const size_t cell : CellsThatRan(samples)) {
    const Run* run = FaultRun(samples, cell, Trial::kCorruption, 2, objections);
    if (run == nullptr) continue;
    damaged += run->daemon.damaged_segments;
    if (run->daemon.damaged_segments == 0)
      objections.Add(Finding::kNoVerdict, "{}: the daemon never met the damage",
                     samples.cells[cell].name);
  }
  return objections.Finish(
      "Corruption",
      fmt::format("The candidate caught {} damaged segments, and no output changed", damaged));
}

Check CheckFallback(const Samples& samples) {
  Objections objections;
  for (const size_t cell : CellsThatRan(samples)) {
    const Run* run = FaultRun(samples, cell, Trial::kFallback, 3, objections);
    if (run == nullptr) continue;
    const std::string& name = samples.cells[cell].name;
    const auto fault = [&](size_t step) { return run->batches[step].requests.front().fault; };
    if (!fault(0).empty() || fault(1).empty()) {
      objections.Add(Finding::kNoVerdict, "{}: no request met the daemon's death", name);
    } else if (!fault(2).empty() || run->daemon.requests < 2) {
      objections.Add(Finding::kFail, "{}: the daemon did not serve after its restart. {}", name,
                     fault(2));
    } else if (run->batches[2].requests.front().restored_tokens == 0) {
      objections.Add(Finding::kNoVerdict, "{}: nothing that was flushed came back after the kill",
                     name);
    }
  }
  return objections.Finish(
      "Fallback",
      "Requests that met a killed candidate gave cold's outputs, and its store came back");
}

// Of the logarithm of the cost ratio. The unit is the pair of runs in one repeat, since the
// requests of a run share its luck. One missing pair voids it, or failures could pick the pairs.
Estimate PairedEstimate(const Samples& samples, size_t cell, const Metric& metric, Arm other) {
  std::vector<double> logarithms;
  for (uint64_t repeat = 0; repeat < samples.plan.cells[cell].repeats; ++repeat) {
    const std::optional<CompleteRun> ours = FindComplete(samples, cell, Arm::kCandidate, repeat);
    const std::optional<CompleteRun> theirs = FindComplete(samples, cell, other, repeat);
    if (!ours || !theirs || !metric.HasSamples(*ours) || !metric.HasSamples(*theirs)) return {};
    const double logarithm = std::log(metric.value(*ours) / metric.value(*theirs));
    if (!std::isfinite(logarithm)) return {};
    logarithms.push_back(metric.better == Better::kHigher ? -logarithm : logarithm);
  }
  return logarithms.size() < kLeastRepeats ? Estimate() : Estimate::OfMean(logarithms);
}

Ratio RatioOf(const Estimate& estimate, double confidence) {
  const double margin = estimate.Margin(confidence);
  return {std::exp(estimate.mean - margin), std::exp(estimate.mean),
          std::exp(estimate.mean + margin)};
}

// A single cell can reject, and there are many, so theirs are always at the plan's confidence.
// Modelled cells stay out of the combined ratio: they can stop a promotion, but never carry one.
Comparison Compare(const Samples& samples, const Metric& metric, Arm other, double confidence) {
  Comparison comparison{.cells = std::vector<Ratio>(samples.cells.size())};
  std::vector<Estimate> estimates;
  for (const size_t cell : CellsThatRan(samples)) {
    const Estimate estimate = PairedEstimate(samples, cell, metric, other);
    comparison.cells[cell] = RatioOf(estimate, samples.plan.confidence);
    if (!samples.plan.cells[cell].is_modelled()) estimates.push_back(estimate);
  }
  if (!estimates.empty()) comparison.combined = RatioOf(Estimate::Combined(estimates), confidence);
  return comparison;
}

Objections CheckEachCell(const Samples& samples, const Comparison& comparison, double limit,
                         Arm other) {
  Objections objections;
  bool any_measured = false;
  for (const size_t cell : CellsThatRan(samples)) {
    const Ratio& ratio = comparison.cells[cell];
    const bool is_modelled = samples.plan.cells[cell].is_modelled();
    const std::string name = samples.cells[cell].name + (is_modelled ? " (modelled)" : "");
    any_measured = any_measured || !is_modelled;
    if (!ratio.known()) {
      objections.Add(Finding::kNoVerdict,
                     "{}: it needs a value above zero in every run, and {} repeats", name,
                     kLeastRepeats);
    } else if (ratio.low > limit) {
      objections.Add(Finding::kFail, "{}: worse than {}, at {}", name, Name(other), ToText(ratio));
    } else if (ratio.value > std::max(limit, kSuspect)) {
      objections.Add(Finding::kNoVerdict, "{}: perhaps worse than {}, at {}", name, Name(other),
                     ToText(ratio));
    }
  }
  if (!any_measured) {
    objections.Add(Finding::kNoVerdict,
                   "No cell ran a real model, and modelled figures cannot promote");
  }
  return objections;
}

Check CheckPrimary(const Samples& samples, const Comparison& comparison) {
  const double gain = samples.plan.min_gain;
  const Ratio& ratio = comparison.combined;
  const std::string text = ToText(ratio);
  Objections objections = CheckEachCell(samples, comparison, 1 + gain, Arm::kCurrent);
  if (ratio.low > 1) {
    objections.Add(Finding::kFail, "Worse than current, at {}", text);
  } else if (ratio.low >= 1 - gain) {
    objections.Add(Finding::kFail, "No gain of {:g}% over current, at {}", 100 * gain, text);
  } else if (ratio.high >= 1 - gain) {
    objections.Add(Finding::kNoVerdict, "Too noisy to tell a gain of {:g}%, at {}", 100 * gain,
                   text);
  }
  return objections.Finish(samples.plan.primary->label, "Better than current, at " + text);
}

Check CheckDecode(const Samples& samples, const Comparison& comparison) {
  const Ratio& ratio = comparison.combined;
  const std::string text = ToText(ratio);
  Objections objections = CheckEachCell(samples, comparison, kDecodeLimit, Arm::kDiskOff);
  if (ratio.low > kDecodeLimit) {
    objections.Add(Finding::kFail, "Over {} times disk-off's, at {}", kDecodeLimit, text);
  } else if (ratio.high > kDecodeLimit) {
    objections.Add(Finding::kNoVerdict, "Too noisy to tell from {} times disk-off's, at {}",
                   kDecodeLimit, text);
  }
  return objections.Finish("Decode p99",
                           fmt::format("Within {} times disk-off's, at {}", kDecodeLimit, text));
}

}  // namespace

std::string ToText(const Ratio& ratio) {
  if (!ratio.known()) return "no data";
  return fmt::format("{:.3f} ({:.3f} to {:.3f})", ratio.value, ratio.low, ratio.high);
}

Verdict Judge(const Samples& samples) {
  const Plan& plan = samples.plan;
  Verdict verdict{.primary = Compare(samples, *plan.primary, Arm::kCurrent, plan.confidence),
                  .decode = Compare(samples, DecodeP99(), Arm::kDiskOff, kDecodeConfidence)};
  verdict.checks = {CheckSamples(samples),
                    CheckOutputs(samples),
                    CheckTiers(samples),
                    CheckCorruption(samples),
                    CheckFallback(samples),
                    CheckPrimary(samples, verdict.primary),
                    CheckDecode(samples, verdict.decode)};
  verdict.finding = Finding::kPass;
  for (Check& check : verdict.checks) {
    // No check passes on nothing.
    if (CellsThatRan(samples).empty() && check.finding == Finding::kPass)
      check = {check.name, Finding::kNoVerdict, "No cell ran"};
    verdict.finding = std::max(verdict.finding, check.finding);
  }
  return verdict;
}

}  // namespace kvtier::bench::gate
