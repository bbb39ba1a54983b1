// Objects in a bucket. A collection of records is a folder, with an object for each record.
#include "absl/container/flat_hash_set.h"
#include "base/errors.h"
#include "daemon/remote/s3_client.h"

namespace kvtier::daemon {
namespace {

std::string EscapedForUrl(const std::string& text) {
  const std::unique_ptr<char, decltype(&curl_free)> escaped(
      curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), curl_free);
  return escaped.get();
}

// The objects that were there a short while ago. S3 charges for every look, and each turn of a
// conversation would look at all of its earlier segments again.
//
// Thread-safe.
class RecentlySeen {
 public:
  bool Contains(const std::string& name) {
    const Lock lock(mutex_);
    ForgetIfOld();
    return hashes_.contains(absl::HashOf(name));
  }

  void Note(const std::string& name, bool exists) {
    const Lock lock(mutex_);
    ForgetIfOld();
    // The others were probably written at the same time, and have expired with it.
    if (!exists && hashes_.contains(absl::HashOf(name))) hashes_.clear();
    if (exists) hashes_.insert(absl::HashOf(name));
  }

 private:
  static constexpr size_t kMost = 200'000;
  static constexpr std::chrono::minutes kLongest{5};

  void ForgetIfOld() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (hashes_.size() < kMost && Clock::now() - since_ < kLongest) return;
    hashes_.clear();
    since_ = Clock::now();
  }

  Mutex mutex_;
  Time since_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<size_t> hashes_ ABSL_GUARDED_BY(mutex_);
};

class S3Store final : public ObjectStore {
 public:
  S3Store(const RemoteAddress& address, AwsServer server, AwsCredentials credentials, Limits limits)
      : prefix_(address.prefix),
        client_(std::move(server), std::move(credentials), address.place, std::move(limits)) {}

  absl::Status Get(const std::string& name, ObjectSink& sink) override {
    S3Request request{.target = Target(name), .sink = &sink};
    KVTIER_RETURN_IF_ERROR(client_.Perform(request));
    seen_.Note(name, request.found);
    return request.found ? absl::OkStatus() : absl::NotFoundError("there is no such object");
  }

  absl::Status Put(const std::string& name, std::span<const std::string_view> pieces,
                   absl::FunctionRef<bool()> is_intact) override {
    S3Request request{Method::kPut, Target(name), pieces};
    request.is_intact.emplace(is_intact);
    KVTIER_RETURN_IF_ERROR(client_.Perform(request));
    seen_.Note(name, request.found);
    return request.found ? absl::OkStatus() : NotS3();
  }

  absl::StatusOr<std::vector<bool>> Has(std::span<const std::string> names) override {
    std::vector<bool> found(names.size(), true);
    std::vector<size_t> asked;
    std::vector<S3Request> requests;
    for (size_t i = 0; i < names.size(); ++i) {
      if (seen_.Contains(names[i])) continue;
      asked.push_back(i);
      requests.push_back({Method::kHead, Target(names[i])});
    }
    KVTIER_RETURN_IF_ERROR(client_.Perform(requests));
    for (size_t i = 0; i < asked.size(); ++i) {
      found[asked[i]] = requests[i].found;
      seen_.Note(names[asked[i]], requests[i].found);
    }
    return found;
  }

  absl::Status Delete(const std::string& name) override {
    seen_.Note(name, false);
    S3Request request{Method::kDelete, Target(name)};
    return client_.Perform(request);
  }

  absl::Status DeleteAll(const std::string& prefix, absl::FunctionRef<bool()> give_up) override {
    Page page;
    do {
      if (give_up()) return absl::CancelledError("the call was cancelled");
      KVTIER_ASSIGN_OR_RETURN(page, List(prefix, page.next));
      std::vector<S3Request> requests;
      for (const std::string& name : page.names) {
        seen_.Note(name, false);
        requests.push_back({Method::kDelete, Target(name)});
      }
      KVTIER_RETURN_IF_ERROR(client_.Perform(requests));
    } while (!page.next.empty());
    return absl::OkStatus();
  }

  // This is called every second, so it also picks up new credentials.
  absl::StatusOr<Records> ReadRecords(const std::string& collection) override {
    if (auto credentials = AwsCredentials::Read(); credentials.ok())
      client_.SetCredentials(*std::move(credentials));
    // A record may be replaced by another between the listing and the reading.
    for (int tries = 0; tries < 3; ++tries) {
      KVTIER_ASSIGN_OR_RETURN(const Page page, List(collection + "/", ""));
      std::vector<S3Request> requests;
      for (const std::string& name : page.names) requests.push_back({.target = Target(name)});
      KVTIER_RETURN_IF_ERROR(client_.Perform(requests));
      if (!std::ranges::all_of(requests, &S3Request::found)) continue;
      Records records;
      for (size_t i = 0; i < requests.size(); ++i)
        records[page.names[i].substr(collection.size() + 1)] = std::move(requests[i].answer);
      return records;
    }
    return absl::UnavailableError("it lists objects that it does not have");
  }

  absl::Status PutRecord(const std::string& collection, const std::string& id,
                         std::string_view record) override {
    return Put(collection + "/" + id, {&record, 1}, [] { return true; });
  }

  absl::Status DeleteRecord(const std::string& collection, const std::string& id) override {
    S3Request request{Method::kDelete, Target(collection + "/" + id)};
    return client_.Perform(request);
  }

 private:
  using Method = S3Request::Method;

  struct Page {
    std::vector<std::string> names;
    std::string next;  // Names the next page; empty for the last. Even an empty page can have one.
  };

  static absl::Status NotS3() {
    return absl::FailedPreconditionError("its answer is not S3's; check AWS_ENDPOINT_URL");
  }

  std::string Target(const std::string& name) const { return "/" + prefix_ + name; }

  // Leaves out the names that kvtier would not have chosen, which would need escaping.
  absl::StatusOr<Page> List(const std::string& prefix, const std::string& token) {
    S3Request request{
        .target = "?" + (token.empty() ? "" : "continuation-token=" + EscapedForUrl(token) + "&") +
                  "list-type=2&prefix=" + EscapedForUrl(prefix_ + prefix)};
    KVTIER_RETURN_IF_ERROR(client_.Perform(request));
    if (!request.found || request.answer.find("<ListBucketResult") == std::string::npos)
      return NotS3();
    Page page;
    for (const std::string& key : XmlTexts(request.answer, "Key")) {
      if (key.starts_with(prefix_ + prefix) &&
          key.find_first_not_of("0123456789abcdef/", prefix_.size() + prefix.size()) ==
              std::string::npos)
        page.names.push_back(key.substr(prefix_.size()));
    }
    if (XmlTexts(request.answer, "IsTruncated") != std::vector<std::string>{"true"}) return page;
    const std::vector<std::string> next = XmlTexts(request.answer, "NextContinuationToken");
    if (next.size() != 1 || next.front().empty() || next.front() == token) return NotS3();
    page.next = next.front();
    return page;
  }

  const std::string prefix_;
  S3Client client_;
  RecentlySeen seen_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ObjectStore>> OpenS3(const RemoteAddress& address,
                                                    const ObjectStore::Limits& limits) {
  KVTIER_ASSIGN_OR_RETURN(AwsServer server, AwsServer::Read());
  KVTIER_ASSIGN_OR_RETURN(AwsCredentials credentials, AwsCredentials::Read());
  return std::make_unique<S3Store>(address, std::move(server), std::move(credentials), limits);
}

}  // namespace kvtier::daemon
