#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace kvtier {

// Positions that are expected to behave alike; History says which is which.
enum class ReuseClass : uint8_t {};
inline constexpr size_t kReuseClasses = 72;

// Learns the rate at which positions are requested again, by class and by how long they have been
// idle. The rate is reuses over time spent waiting, and those still waiting count, so a class does
// not look good merely because its failures have not been seen yet. A class with little evidence
// leans on all classes together, and with none at all the rate falls with age, which ranks as LRU
// does. Times are in seconds.
class ReuseModel {
 public:
  // Idle times fall in geometric buckets, from 30 ms to two days.
  static constexpr size_t kAges = 44;
  static double StartOf(size_t age);
  static size_t AgeOf(double idle);

  // Positions of one class that were last requested at one time.
  struct Waiting {
    ReuseClass kind{};
    size_t age = 0;
    double since = 0;
    double weight = 0;
  };

  ReuseModel();

  // They wait in their bucket from `from` to `until`.
  void BeginWait(const Waiting& waiting, double from);
  void EndWait(const Waiting& waiting, double until, bool reused);
  // Keeps this share of the evidence so far, and brings the estimates up to date.
  void Refit(double now, double kept);

  // Hits for each second in the cache, if it is kept for the best length of time.
  double HitDensity(ReuseClass kind, double idle) const;
  // The chance of a hit in that time.
  double ReuseProbability(ReuseClass kind, double idle) const;

  struct Outlook {
    double probability = 0;  // Of a reuse within the stay.
    double stay = 0;         // Expected seconds until the reuse or the stay's end.
  };
  // For the stay that gains most when each second costs `rent` of a hit.
  Outlook OutlookAt(ReuseClass kind, double idle, double rent) const;

 private:
  struct Cell {
    double reuses = 0;
    double waited = 0;  // By those that have left the bucket.
    double waiting = 0;
    double waiting_since = 0;  // Weighted sum of when they entered it.
    // For one that enters the bucket: its chance of a reuse there, and its expected time there.
    double probability = 0;
    double stay = 0;
    double density = 0;
    double densest_probability = 0;
  };
  using Row = std::array<Cell, kAges>;

  static void Fit(Row& row, const std::array<double, kAges>& pooled, double now);
  static double Exposure(const Cell& cell, double now);

  std::array<Row, kReuseClasses> classes_{};
};

}  // namespace kvtier
