#pragma once

#include <curl/curl.h>

#include <set>

#include "daemon/remote/aws_settings.h"
#include "daemon/remote/idle_pool.h"
#include "daemon/remote/object_store.h"

namespace kvtier::daemon {

struct S3Request {
  enum class Method : uint8_t { kGet, kHead, kPut, kDelete };

  Method method = Method::kGet;
  // What follows the bucket's name in the URL. A query must be sorted and escaped, since older
  // releases of libcurl sign it as it is.
  std::string target;
  std::span<const std::string_view> body;
  ObjectSink* sink = nullptr;  // Without one, the answer goes to `answer`.

  std::optional<absl::FunctionRef<bool()>> is_intact;  // As for ObjectStore::Put.

  bool found = false;  // False if the server has no such object.
  std::string answer;
};

// Open connections, for one caller at a time.
struct S3Connections {
  std::set<curl_socket_t> sockets;
  std::unique_ptr<CURLM, decltype(&curl_multi_cleanup)> multi{curl_multi_init(),
                                                              curl_multi_cleanup};
};

// Sends signed requests to one bucket, with path-style URLs.
//
// Thread-safe.
class S3Client {
 public:
  S3Client(AwsServer server, AwsCredentials credentials, std::string bucket,
           ObjectStore::Limits limits);

  // Runs the requests side by side, a few at a time. A missing object is no error.
  absl::Status Perform(std::span<S3Request> requests);
  absl::Status Perform(S3Request& request) { return Perform({&request, 1}); }
  void SetCredentials(AwsCredentials credentials);

 private:
  absl::Status PerformTogether(S3Connections& connections, std::span<S3Request> requests);

  const AwsServer server_;
  const std::string bucket_;
  const ObjectStore::Limits limits_;
  IdlePool<S3Connections> idle_;
  Mutex mutex_;
  AwsCredentials credentials_ ABSL_GUARDED_BY(mutex_);
};

// The text of each <tag> in one of S3's answers, as it is written there.
std::vector<std::string> XmlTexts(std::string_view xml, std::string_view tag);

}  // namespace kvtier::daemon
