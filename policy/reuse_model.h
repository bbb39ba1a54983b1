#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "policy/traits.h"

namespace kvtier {

// Learns the chance that positions are requested again, from their Traits and from how long they
// have been idle. Time is counted in requests, not seconds, since only other requests push a
// segment out. So the model works alike at any speed, and a quiet night or a restart ages nothing.
//
// The log-odds of a reuse at each age are a sum of weights: some for the idle time, and for each
// trait a level and a curve over the idle time. Each weight has a variance, and a surprise moves
// the uncertain weights most (a Kalman filter without covariances). Until positions have come back,
// the rate of reuse falls with the idle time, which ranks as LRU does.
class ReuseModel {
 public:
  // An age is a bucket of idle times. The buckets grow geometrically, up to 393,000 requests.
  static constexpr size_t kAges = 32;
  static uint64_t StartOf(size_t age);
  static size_t AgeOf(uint64_t idle);

  struct Outlook {
    double probability = 0;  // Of a reuse within the stay.
    double stay = 0;         // The expected time until the reuse or the stay's end.
  };

  // What lies ahead of positions that have reached some age.
  class Forecast {
   public:
    // Expected hits per request, if the positions stay for as long as maximises that rate.
    double density() const { return densities_[age_]; }
    // The outlook if they stay for as long as their density is at least `rent`.
    Outlook At(double rent) const;

   private:
    friend class ReuseModel;

    size_t age_ = 0;
    std::array<Outlook, kAges> within_{};  // For positions that enter each bucket.
    std::array<double, kAges> densities_{};
  };

  ReuseModel();

  // Of `samples` that reached `age`, `reused` came back at that age. Both may be fractions.
  void Observe(const Traits& traits, size_t age, double reused, double samples);
  Forecast Predict(const Traits& traits, size_t age) const;
  // How many it has observed, apart from those of shared positions.
  double reuses() const { return reuses_; }

  // The weights, for Adopt in a later process. Adopt returns false, and changes nothing, if it
  // cannot decode them or this model has observed more reuses.
  std::string Encoded() const;
  bool Adopt(std::string_view encoded);

 private:
  struct Weight {
    float value = 0;
    float variance = 0;
  };

  // Calls `visit` with the index of each weight that counts at `age`, and its share.
  static void ForEachTerm(const Traits& traits, size_t age, const auto& visit);

  std::vector<Weight> weights_;
  double reuses_ = 0;
};

}  // namespace kvtier
