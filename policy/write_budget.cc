#include "policy/write_budget.h"

#include <algorithm>

namespace kvtier {

WriteBudget::WriteBudget(Bytes per_day)
    : per_second_(static_cast<double>(per_day.count()) / Seconds(std::chrono::hours(24))),
      most_saved_(static_cast<double>(per_day.count()) / 4),
      balance_(most_saved_) {}

void WriteBudget::Accrue(double seconds) {
  balance_ = std::min(most_saved_, balance_ + per_second_ * seconds);
}

bool WriteBudget::Allows(Bytes size) const {
  return most_saved_ == 0 || balance_ >= static_cast<double>(size.count());
}

double WriteBudget::Scarcity() const {
  return most_saved_ == 0 ? 0 : std::max(0.0, most_saved_ / 2 / std::max(balance_, 1.0) - 1);
}

}  // namespace kvtier
