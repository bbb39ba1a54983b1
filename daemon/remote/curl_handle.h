#pragma once

#include <curl/curl.h>

#include <array>
#include <memory>
#include <string>

#include "absl/status/status.h"

namespace kvtier::daemon {

// A libcurl handle that talks only to the host in its URL: it uses no proxy and follows no
// redirect. It verifies the server's certificate against `ca_file`, or the system's if that is
// empty.
class CurlHandle {
 public:
  CurlHandle(const std::string& url, const std::string& ca_file);
  CurlHandle(const CurlHandle&) = delete;
  CurlHandle& operator=(const CurlHandle&) = delete;

  // libcurl wants a long for every number.
  void Set(CURLoption option, long value) { curl_easy_setopt(get(), option, value); }
  void Set(CURLoption option, const std::string& value) {
    curl_easy_setopt(get(), option, value.c_str());
  }
  template <typename Value>
  void Set(CURLoption option, Value* value) {
    curl_easy_setopt(get(), option, value);
  }

  CURL* get() const { return handle_.get(); }
  absl::Status Explain(CURLcode code) const;

 private:
  std::array<char, CURL_ERROR_SIZE> error_{};
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle_;
};

// Fails unless `path` is empty or names a readable file.
absl::Status CheckReadable(std::string_view setting, const std::string& path);

}  // namespace kvtier::daemon
