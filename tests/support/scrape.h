#pragma once

#include <string>
#include <vector>

#include "tests/support/test_daemon.h"

namespace kvtier {

// Fails for any status but 200; `more` are further arguments for curl.
Ran HttpGet(const std::string& url, const std::vector<std::string>& more = {});

// One reading of a daemon's metrics.
struct Scrape {
  explicit Scrape(const v1::StatusReply& status);

  // Adds up the series of that name, less "kvtier_", that have all of these label values. Fails the
  // test if there is none.
  double Sum(const std::string& name, const std::vector<std::string>& labels = {}) const;
  std::vector<std::string> Families() const;

  std::string text;
};

}  // namespace kvtier
