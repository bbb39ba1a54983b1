#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace kvtier {

// A set of positions that are expected to be reused alike. history.cc defines the classes.
enum class ReuseClass : uint8_t {};
inline constexpr size_t kReuseClasses = 72;

// Learns the rate at which positions are requested again, by class and by how long they have been
// idle. The rate is the number of reuses over the time spent waiting for one. Positions that are
// still waiting count, or a class would look good until its failures were known. A class with
// little evidence borrows from all classes together. With no evidence the rate falls with age,
// which ranks as LRU does. Times are in seconds.
class ReuseModel {
 public:
  // An age is a bucket of idle times. The buckets grow geometrically, from 30 ms to two days.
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

  // Record when the positions start and stop waiting in the bucket `waiting.age`.
  void BeginWait(const Waiting& waiting, double from);
  void EndWait(const Waiting& waiting, double until, bool reused);
  // Fades the evidence so far to the share `kept`, and recomputes the estimates.
  void Refit(double now, double kept);
  // Each bucket's reuses and time waited, for AdoptEvidence in a later process. A model adopts
  // evidence once, since every store offers its own copy.
  std::string Evidence(double now) const;
  void AdoptEvidence(std::string_view evidence, double now);

  // Expected hits per second in the cache, if the position stays as long as maximises that rate.
  double HitDensity(ReuseClass kind, double idle) const;
  // The chance of a hit during that stay.
  double ReuseProbability(ReuseClass kind, double idle) const;

  struct Outlook {
    double probability = 0;  // Of a reuse within the stay.
    double stay = 0;         // Expected seconds until the reuse or the stay's end.
  };
  // The outlook if the position stays for as long as its hit density is at least `rent`.
  Outlook OutlookAt(ReuseClass kind, double idle, double rent) const;

 private:
  struct Cell {
    double reuses = 0;
    double waited = 0;  // Total time of the positions that have left the bucket.
    double waiting = 0;
    double waiting_since = 0;  // Weighted sum of the entry times of those still waiting.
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
  bool has_adopted_ = false;
};

}  // namespace kvtier
