#include "policy/sizing/advice.h"

#include <fmt/format.h>

#include <algorithm>

namespace kvtier {
namespace {

// As a share of the requests.
constexpr double kMissesWorthFixing = 0.1;
// In hit rate. A smaller gain is within the estimates' error.
constexpr double kGainWorthBuying = 0.03;
constexpr double kLargeShortfall = 0.1;
constexpr double kNegligibleLoss = 0.01;
constexpr double kMuchIsNew = 0.25;
constexpr double kNextToNoHits = 0.02;

struct Remedy {
  MissReason miss;
  std::string_view text;
};

constexpr std::array<Remedy, 3> kRemedies = {{
    {MissReason::kOtherNamespace,
     "missed a prefix that another namespace of the same model has, so make the workers agree on "
     "the fields that `kvtier ls` names before you add space"},
    {MissReason::kIncomplete,
     "missed a prefix that lacks a shard or group, so check that every rank publishes before you "
     "add space"},
    {MissReason::kUnavailable,
     "missed a prefix on a disk that is out of service, so bring that disk back before you add "
     "space"},
}};

std::string Rate(double share) { return fmt::format("{:.0f}%", 100 * share); }

std::string SizeAdvice(const Sizing& sizing) {
  const double half = sizing.estimates[0].hit_rate;
  const double now = sizing.estimates[1].hit_rate;
  const double twice = sizing.estimates[2].hit_rate;
  const double four_times = sizing.estimates[3].hit_rate;
  const bool has_ssd = sizing.estimates[1].sizes.ssd > Bytes(0);
  const std::string_view tiers = has_ssd ? "RAM and SSD" : "RAM";
  if (sizing.lru_hit_rate - now >= kLargeShortfall) {
    return fmt::format(
        "The hit rate is {} although this much space allows about {}, so look at the tenants' "
        "limits and at `kvtier decisions` before you add space.",
        Rate(now), Rate(sizing.lru_hit_rate));
  }
  if (four_times - now >= kGainWorthBuying) {
    return fmt::format(
        "More space would help: twice the {} would take the hit rate from {} to about {}, and four "
        "times to about {}{}.",
        tiers, Rate(now), Rate(twice), Rate(four_times),
        has_ssd ? "" : ", as would an SSD of that size");
  }
  if (sizing.gain_beyond >= 2 * kGainWorthBuying) {
    return fmt::format(
        "Only far more space would help: four times the {} would leave the hit rate at about {}, "
        "while an unlimited cache would reach about {}.",
        tiers, Rate(four_times), Rate(four_times + sizing.gain_beyond));
  }
  if (sizing.times_filled < 1)
    return "The traffic has not filled the cache yet, so more space would not have helped so far.";
  // What is new may belong to a larger working set that has not come round again yet.
  if (sizing.times_filled < Sizing::kScales.back() && 1 - four_times >= kMuchIsNew)
    return "More space would not have helped so far, but it is too early to tell until the traffic "
           "has filled the cache four times.";
  if (four_times < kNextToNoHits)
    return "Recent prompts have hardly ever repeated a whole segment, so more space would not "
           "help.";
  if (now - half < kNegligibleLoss) {
    const bool needs_its_ram =
        sizing.estimates[1].ram_hit_rate - sizing.estimates[0].ram_hit_rate >= kGainWorthBuying;
    return fmt::format("Half the {} would do: the hit rate would stay at about {}.",
                       has_ssd && needs_its_ram ? "SSD" : tiers, Rate(half));
  }
  return fmt::format(
      "The size is right: half the {} would lower the hit rate from {} to about {}, and more would "
      "add little.",
      tiers, Rate(now), Rate(half));
}

}  // namespace

std::string AdviceFor(const Sizing& sizing) {
  if (sizing.estimates.empty()) {
    return fmt::format("Advice on the size needs {} recent requests, and there have been {}.",
                       Sizing::kLeastRequests, sizing.requests);
  }
  const auto share_of = [&](const Remedy& remedy) { return sizing.misses[remedy.miss]; };
  const Remedy& commonest = *std::ranges::max_element(kRemedies, {}, share_of);
  if (share_of(commonest) >= kMissesWorthFixing)
    return fmt::format("{} of recent requests {}.", Rate(share_of(commonest)), commonest.text);
  if (!sizing.loses_publishes()) return SizeAdvice(sizing);
  return fmt::format(
      "{} of recently published segments were given up before they reached the SSD, so add a "
      "faster disk or give publishes more time before you add space.",
      Rate(sizing.lost_publishes));
}

}  // namespace kvtier
