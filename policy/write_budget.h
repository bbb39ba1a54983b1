#pragma once

#include "kvtier/units.h"

namespace kvtier {

// A daily allowance of SSD writes. It accrues evenly and up to a quarter of a day's can be saved,
// so a busy hour may spend what a quiet night did not.
class WriteBudget {
 public:
  // A `per_day` of zero means no limit.
  explicit WriteBudget(Bytes per_day);

  void Accrue(double seconds);
  void Spend(Bytes size) { balance_ -= static_cast<double>(size.count()); }

  bool Allows(Bytes size) const;
  // A surcharge on writes: zero while the balance is at least half full, then rising without bound.
  double Scarcity() const;

 private:
  const double per_second_;
  const double most_saved_;
  double balance_;
};

}  // namespace kvtier
