#include "policy/resume_rates.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/binary.h"

namespace kvtier {
namespace {

constexpr uint32_t kMostSamples = 1024;
// No rate falls to zero, so that such segments still leave in order of reuse.
constexpr double kLeastRate = 1.0 / 256;

}  // namespace

void ResumeRates::Mean::Add(double sample) {
  samples = std::min(samples + 1, kMostSamples);
  value += static_cast<float>((std::max(sample, kLeastRate) - value) / samples);
}

double ResumeRates::operator[](Place place) const {
  if (place == Place::kEnd) return 1;
  return place == Place::kMidway ? midway_.value : former_end_.value;
}

void ResumeRates::Observe(Place place, double saved) {
  if (place == Place::kMidway) midway_.Add(saved);
  if (place == Place::kFormerEnd) former_end_.Add(std::min(saved, 1.0));
}

std::string ResumeRates::Encoded() const {
  std::string encoded;
  for (const Mean& mean : {midway_, former_end_}) {
    AppendBinary(encoded, std::bit_cast<uint32_t>(mean.value));
    AppendBinary(encoded, mean.samples);
  }
  return encoded;
}

std::optional<ResumeRates> ResumeRates::Consume(std::string_view& encoded) {
  ResumeRates rates;
  for (Mean* mean : {&rates.midway_, &rates.former_end_}) {
    uint32_t bits = 0;
    if (!ConsumeBinary(encoded, bits) || !ConsumeBinary(encoded, mean->samples))
      return std::nullopt;
    mean->value = std::bit_cast<float>(bits);
    if (!std::isnormal(mean->value) || mean->value < 0 || mean->samples > kMostSamples)
      return std::nullopt;
  }
  return rates;
}

}  // namespace kvtier
