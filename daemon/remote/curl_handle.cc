#include "daemon/remote/curl_handle.h"

#include <unistd.h>

#include <cstring>

#include "base/errors.h"
#include "base/text.h"

namespace kvtier::daemon {

CurlHandle::CurlHandle(const std::string& url, const std::string& ca_file)
    : handle_(nullptr, curl_easy_cleanup) {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  handle_.reset(curl_easy_init());
  KVTIER_INVARIANT(started == CURLE_OK && handle_ != nullptr);
  Set(CURLOPT_URL, url);
  Set(CURLOPT_ERRORBUFFER, error_.data());
  Set(CURLOPT_PROXY, "");
  Set(CURLOPT_NOSIGNAL, 1);
  Set(CURLOPT_TCP_KEEPALIVE, 1);
#if CURL_AT_LEAST_VERSION(7, 87, 0)
  Set(CURLOPT_QUICK_EXIT, 1);  // Or a timeout would still wait for a name server that hangs.
#endif
  if (ca_file.empty()) return;
  Set(CURLOPT_CAINFO, ca_file);
  Set(CURLOPT_CAPATH, static_cast<const char*>(nullptr));
}

absl::Status CurlHandle::Explain(CURLcode code) const {
  if (code == CURLE_OK) return absl::OkStatus();
  return absl::UnavailableError(error_.front() != '\0' ? error_.data() : curl_easy_strerror(code));
}

absl::Status CheckReadable(std::string_view setting, const std::string& path) {
  if (path.empty() || access(path.c_str(), R_OK) == 0) return absl::OkStatus();
  return Invalid("{}: cannot read {}: {}", setting, Quoted(path), std::strerror(errno));
}

}  // namespace kvtier::daemon
