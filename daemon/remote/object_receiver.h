#pragma once

#include <atomic>
#include <functional>

#include "daemon/remote/local_cache.h"
#include "daemon/remote/object_store.h"

namespace kvtier::daemon {

// Publishes one object's segment as it arrives. The bytes go straight into the RAM tier, so fetches
// need no memory beyond its budget, and become visible only once their checksum is right.
//
// Not thread-safe.
class ObjectReceiver final : public ObjectSink {
 public:
  struct Listener {
    // Called once the header is known to be right. An error declines the object.
    std::function<absl::Status(Bytes size)> on_header;
    std::function<void(Bytes count)> on_bytes;
  };

  ObjectReceiver(const LocalCache::Opened& into, SegmentPlace place, Listener listener);
  ~ObjectReceiver() override;

  std::span<char> Room() override;
  // Fails with kDataLoss for a damaged object, with kAlreadyExists if the cache has the segment or
  // is getting it, and with kAborted if the cache does not take it.
  absl::Status Filled(size_t count) override;
  // Call it when the object has ended. It fails in the same ways.
  absl::Status Finish();

 private:
  enum class Part : uint8_t { kHeader, kNote, kSegment, kExcess };

  absl::Status EndHeader();
  absl::Status ClaimRam();
  void NextExtent();

  const LocalCache::Opened& into_;
  Driver& driver_;
  const SegmentPlace place_;
  const ObjectId id_;
  const Listener listener_;
  Part part_ = Part::kHeader;
  std::array<char, ObjectHeader::kEncodedBytes> start_{};
  std::span<char> room_ = start_;
  ObjectHeader header_;
  std::string note_;
  std::atomic<bool> abandoned_ = false;
  Transfer transfer_;
  std::optional<Transfer::OwnCopy> copy_;
  size_t extents_begun_ = 0;
  Bytes unplaced_;  // The bytes beyond the extents that have been begun.
};

}  // namespace kvtier::daemon
