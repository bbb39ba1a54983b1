#include "daemon/remote/s3_client.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <deque>

#include "base/errors.h"
#include "base/text.h"
#include "daemon/remote/curl_handle.h"

namespace kvtier::daemon {
namespace {

constexpr size_t kRequestsTogether = 16;
constexpr long kCurlBufferBytes = 256 << 10;

// Only the error's code is shown, since the rest of the answer names the object and the access key.
absl::Status S3Refusal(long status, std::string_view answer) {
  const std::vector<std::string> codes = XmlTexts(answer, "Code");
  const std::string code = codes.empty() ? "" : codes.front().substr(0, 64);
  if (status == 404 && code != "NoSuchBucket") return absl::OkStatus();
  const std::string_view hint =
      status == 404 ? "; create the bucket"
      : status / 100 == 3 || code == "AuthorizationHeaderMalformed"
          ? "; check AWS_REGION and AWS_ENDPOINT_URL"
      : status == 403 || status == 401
          ? "; check the credentials, their permissions and this machine's clock"
          : "";
  return Error(Code::kFailedPrecondition, "it answered with HTTP {}{}{}", status,
               code.empty() ? "" : " " + Quoted(code), hint);
}

int NoteSocket(void* connections, curl_socket_t socket, curlsocktype /*purpose*/) {
  static_cast<S3Connections*>(connections)->sockets.insert(socket);
  return CURL_SOCKOPT_OK;
}

int CloseSocket(void* connections, curl_socket_t socket) {
  static_cast<S3Connections*>(connections)->sockets.erase(socket);
  return close(socket);
}

// Some servers, Garage among them, hold a small body back until its header is acknowledged, which
// Linux would delay by 40 ms.
void AcknowledgeNow(const S3Connections& connections) {
  const int on = 1;
  for (const curl_socket_t socket : connections.sockets)
    setsockopt(socket, IPPROTO_TCP, TCP_QUICKACK, &on, sizeof on);
}

// One request, while libcurl works on it.
class S3Exchange {
 public:
  S3Exchange(S3Connections& connections, S3Request& request, const AwsServer& server,
             const std::string& bucket, const AwsCredentials& credentials, CallTimer& timer)
      : multi_(connections.multi.get()),
        request_(request),
        timer_(timer),
        curl_(server.endpoint + "/" + bucket + request.target, server.ca_file),
        unsent_(request.body) {
    // Objects have their own checksums, and SHA-256 is slower than a network.
    AddHeader("x-amz-content-sha256: UNSIGNED-PAYLOAD");
    if (!credentials.session_token.empty())
      AddHeader("x-amz-security-token: " + credentials.session_token);
    curl_.Set(CURLOPT_HTTPHEADER, headers_.get());
    curl_.Set(CURLOPT_AWS_SIGV4, "aws:amz:" + server.region + ":s3");
    curl_.Set(CURLOPT_USERNAME, credentials.key_id);
    curl_.Set(CURLOPT_PASSWORD, credentials.secret);
    curl_.Set(CURLOPT_HTTP_VERSION, CURL_HTTP_VERSION_1_1);
    curl_.Set(CURLOPT_SOCKOPTFUNCTION, &NoteSocket);
    curl_.Set(CURLOPT_SOCKOPTDATA, &connections);
    curl_.Set(CURLOPT_CLOSESOCKETFUNCTION, &CloseSocket);
    curl_.Set(CURLOPT_CLOSESOCKETDATA, &connections);
    curl_.Set(CURLOPT_PRIVATE, this);
    curl_.Set(CURLOPT_WRITEFUNCTION, &Receive);
    curl_.Set(CURLOPT_WRITEDATA, this);
    if (request.sink != nullptr) curl_.Set(CURLOPT_BUFFERSIZE, kCurlBufferBytes);
    if (request.method == S3Request::Method::kHead) curl_.Set(CURLOPT_NOBODY, 1);
    if (request.method == S3Request::Method::kDelete) curl_.Set(CURLOPT_CUSTOMREQUEST, "DELETE");
    if (request.method == S3Request::Method::kPut) PrepareUpload();
    curl_multi_add_handle(multi_, curl_.get());
  }
  ~S3Exchange() { curl_multi_remove_handle(multi_, curl_.get()); }
  S3Exchange(const S3Exchange&) = delete;
  S3Exchange& operator=(const S3Exchange&) = delete;

  absl::Status Conclude(CURLcode code) {
    KVTIER_RETURN_IF_ERROR(refused_);
    KVTIER_RETURN_IF_ERROR(curl_.Explain(code));
    request_.found = HttpStatus() / 100 == 2;
    return request_.found ? absl::OkStatus() : S3Refusal(HttpStatus(), request_.answer);
  }

 private:
  void AddHeader(const std::string& line) {
    headers_.reset(curl_slist_append(headers_.release(), line.c_str()));
  }

  void PrepareUpload() {
    long size = 0;
    for (const std::string_view piece : unsent_) size += static_cast<long>(piece.size());
    curl_.Set(CURLOPT_UPLOAD, 1);
    curl_.Set(CURLOPT_INFILESIZE, size);
    curl_.Set(CURLOPT_UPLOAD_BUFFERSIZE, kCurlBufferBytes);
    curl_.Set(CURLOPT_EXPECT_100_TIMEOUT_MS, 0L);
    curl_.Set(CURLOPT_READFUNCTION, &Supply);
    curl_.Set(CURLOPT_READDATA, this);
    curl_.Set(CURLOPT_SEEKFUNCTION, &Rewind);
    curl_.Set(CURLOPT_SEEKDATA, this);
  }

  long HttpStatus() const {
    long status = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &status);
    return status;
  }

  static size_t Receive(const char* data, size_t /*one*/, size_t size, void* context) {
    S3Exchange& self = *static_cast<S3Exchange*>(context);
    S3Request& request = self.request_;
    if (request.sink != nullptr && self.HttpStatus() / 100 == 2) {
      self.refused_ = request.sink->Append({data, size});
    } else if (Bytes(request.answer.append(data, size).size()) > kLargestStoreAnswer) {
      self.refused_ = absl::UnavailableError("its answer is too long to be S3's");
    }
    self.timer_.NoteProgress();
    return self.refused_.ok() ? size : 0;
  }

  static size_t Supply(char* room, size_t /*one*/, size_t size, void* context) {
    S3Exchange& self = *static_cast<S3Exchange*>(context);
    while (self.piece_.empty() && !self.unsent_.empty())
      self.piece_ = std::exchange(self.unsent_, self.unsent_.subspan(1)).front();
    const size_t count = self.piece_.copy(room, size);
    self.piece_.remove_prefix(count);
    self.timer_.NoteProgress();
    // A body that lacks its end creates no object.
    const bool is_end = count > 0 && self.piece_.empty() && self.unsent_.empty();
    if (!is_end || !self.request_.is_intact || (*self.request_.is_intact)()) return count;
    self.refused_ = SourceHasChanged();
    return CURL_READFUNC_ABORT;
  }

  // libcurl begins again when it finds that the server has closed an idle connection.
  static int Rewind(void* context, curl_off_t offset, int origin) {
    S3Exchange& self = *static_cast<S3Exchange*>(context);
    self.unsent_ = self.request_.body;
    self.piece_ = {};
    return offset == 0 && origin == SEEK_SET ? CURL_SEEKFUNC_OK : CURL_SEEKFUNC_FAIL;
  }

  CURLM* const multi_;
  S3Request& request_;
  CallTimer& timer_;
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_{nullptr,
                                                                       curl_slist_free_all};
  CurlHandle curl_;
  std::string_view piece_;  // What is left of the one before `unsent_`.
  std::span<const std::string_view> unsent_;
  absl::Status refused_;
};

}  // namespace

std::vector<std::string> XmlTexts(std::string_view xml, std::string_view tag) {
  const std::string opening = fmt::format("<{}>", tag);
  std::vector<std::string> texts;
  for (size_t at = xml.find(opening); at != std::string_view::npos; at = xml.find(opening)) {
    xml.remove_prefix(at + opening.size());
    texts.emplace_back(xml.substr(0, xml.find('<')));
  }
  return texts;
}

S3Client::S3Client(AwsServer server, AwsCredentials credentials, std::string bucket,
                   ObjectStore::Limits limits)
    : server_(std::move(server)),
      bucket_(std::move(bucket)),
      limits_(std::move(limits)),
      credentials_(std::move(credentials)) {}

void S3Client::SetCredentials(AwsCredentials credentials) {
  const Lock lock(mutex_);
  credentials_ = std::move(credentials);
}

absl::Status S3Client::Perform(std::span<S3Request> requests) {
  std::unique_ptr<S3Connections> connections = idle_.Take();
  if (connections == nullptr) {
    connections = std::make_unique<S3Connections>();
    curl_multi_setopt(connections->multi.get(), CURLMOPT_MAXCONNECTS, long{kRequestsTogether});
  }
  while (!requests.empty()) {
    const size_t count = std::min(requests.size(), kRequestsTogether);
    const absl::Status status = PerformTogether(*connections, requests.first(count));
    if (absl::IsDeadlineExceeded(status)) idle_.Clear();
    KVTIER_RETURN_IF_ERROR(status);
    requests = requests.subspan(count);
  }
  idle_.Give(std::move(connections));
  return absl::OkStatus();
}

absl::Status S3Client::PerformTogether(S3Connections& connections, std::span<S3Request> requests) {
  CURLM* multi = connections.multi.get();
  const S3Request::Method method = requests.front().method;
  CallTimer timer(limits_,
                  method == S3Request::Method::kPut || method == S3Request::Method::kDelete);
  std::deque<S3Exchange> exchanges;
  {
    const Lock lock(mutex_);
    for (S3Request& request : requests)
      exchanges.emplace_back(connections, request, server_, bucket_, credentials_, timer);
  }
  while (true) {
    int running = 0;
    if (const CURLMcode code = curl_multi_perform(multi, &running); code != CURLM_OK)
      return absl::InternalError(curl_multi_strerror(code));
    int left = 0;
    while (const CURLMsg* ended = curl_multi_info_read(multi, &left)) {
      void* exchange = nullptr;
      curl_easy_getinfo(ended->easy_handle, CURLINFO_PRIVATE, &exchange);
      KVTIER_RETURN_IF_ERROR(static_cast<S3Exchange*>(exchange)->Conclude(ended->data.result));
      timer.NoteProgress();
    }
    if (running == 0) return absl::OkStatus();
    KVTIER_RETURN_IF_ERROR(timer.Check());
    AcknowledgeNow(connections);
    curl_multi_poll(multi, nullptr, 0, CallTimer::kPollMilliseconds, nullptr);
  }
}

}  // namespace kvtier::daemon
