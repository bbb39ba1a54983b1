// What kvtier needs of a shared store, and the two kinds of server that provide it.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "daemon/remote/config.h"

namespace kvtier::daemon {

// Takes an object's bytes as they arrive, so that they need no buffer on their way into RAM.
class ObjectSink {
 public:
  virtual ~ObjectSink() = default;

  // Where the next bytes go. It is never empty.
  virtual std::span<char> Room() = 0;
  // An error ends the read, which returns that error.
  virtual absl::Status Filled(size_t count) = 0;

  absl::Status Append(std::string_view bytes);
};

// Named objects, which are written whole and which the server may drop at any time. No error
// contains an object's name or a secret.
//
// Thread-safe. Each call blocks on a connection of its own.
class ObjectStore {
 public:
  struct Limits {
    // A call fails once the server has been silent for this long. A write has five times as long.
    Duration silence{};
    std::stop_token stop;  // Makes every call fail soon.
  };
  using Records = std::map<std::string, std::string>;

  // Reads the credentials from the environment, and does not connect yet.
  static absl::StatusOr<std::unique_ptr<ObjectStore>> Open(const RemoteAddress& address,
                                                           const Limits& limits);
  virtual ~ObjectStore() = default;

  // Fails with kNotFound if there is no such object, and with kDataLoss if a part of it is gone.
  virtual absl::Status Get(const std::string& name, ObjectSink& sink) = 0;
  // `is_intact` is asked once the pieces have been read for the last time. If it says no, the
  // object is not created, and the call fails with kAborted.
  virtual absl::Status Put(const std::string& name, std::span<const std::string_view> pieces,
                           absl::FunctionRef<bool()> is_intact) = 0;
  // Which of the objects exist. Where the server allows it, that also renews their expiry.
  virtual absl::StatusOr<std::vector<bool>> Has(std::span<const std::string> names) = 0;
  virtual absl::Status Delete(const std::string& name) = 0;
  virtual absl::Status DeleteAll(const std::string& prefix, absl::FunctionRef<bool()> give_up) = 0;

  // A collection of a few small records, by id. They are given no expiry.
  virtual absl::StatusOr<Records> ReadRecords(const std::string& collection) = 0;
  virtual absl::Status PutRecord(const std::string& collection, const std::string& id,
                                 std::string_view record) = 0;
  virtual absl::Status DeleteRecord(const std::string& collection, const std::string& id) = 0;
};

// ---- For the implementations ----

absl::StatusOr<std::unique_ptr<ObjectStore>> OpenS3(const RemoteAddress& address,
                                                    const ObjectStore::Limits& limits);
absl::StatusOr<std::unique_ptr<ObjectStore>> OpenValkey(const RemoteAddress& address,
                                                        const ObjectStore::Limits& limits);

// The most that an answer other than an object may hold.
inline constexpr Bytes kLargestStoreAnswer = MiB(32);

inline absl::Status SourceHasChanged() {
  return absl::AbortedError("the cache took the segment back");
}

// The value of the first of these variables that is set and not empty.
std::string FirstInEnvironment(std::initializer_list<const char*> names);

// Times one call to the server.
class CallTimer {
 public:
  // How long to block before asking Check again.
  static constexpr int kPollMilliseconds = 50;

  CallTimer(const ObjectStore::Limits& limits, bool is_write);

  void NoteProgress() { last_progress_ = Clock::now(); }
  absl::Status Check() const;

 private:
  Duration silence_;
  std::stop_token stop_;
  Time start_ = Clock::now();
  Time last_progress_ = start_;
};

}  // namespace kvtier::daemon
