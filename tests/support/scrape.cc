#include "tests/support/scrape.h"

#include <algorithm>
#include <sstream>

#include "tests/support/checks.h"

namespace kvtier {

Ran HttpGet(const std::string& url, const std::vector<std::string>& more) {
  std::vector<std::string> arguments = {
      "/usr/bin/curl", "-sS", "--fail-with-body", "--noproxy", "*", "--get", "http://" + url};
  arguments.insert(arguments.end(), more.begin(), more.end());
  return RunProgram(arguments);
}

Scrape::Scrape(const v1::StatusReply& status)
    : text(HttpGet(status.metrics_address() + "/metrics").out) {}

double Scrape::Sum(const std::string& name, const std::vector<std::string>& labels) const {
  std::optional<double> sum;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    if (line.substr(0, line.find_first_of("{ ")) != "kvtier_" + name) continue;
    const auto has_value = [&](const std::string& value) {
      return line.find("=\"" + value + "\"") != std::string::npos;
    };
    if (std::all_of(labels.begin(), labels.end(), has_value))
      sum = sum.value_or(0) + std::stod(line.substr(line.rfind(' ')));
  }
  if (!sum) FAIL("no series " << name << " with " << Catch::Detail::stringify(labels));
  return *sum;
}

std::vector<std::string> Scrape::Families() const {
  std::vector<std::string> families;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("# TYPE ")) families.push_back(line.substr(7, line.rfind(' ') - 7));
  }
  return families;
}

}  // namespace kvtier
