#include "bench/speed.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <optional>
#include <random>
#include <thread>

#include "base/errors.h"
#include "base/size_text.h"
#include "bench/daemon_process.h"
#include "bench/direct_reads.h"
#include "bench/payload.h"
#include "bench/temp_dir.h"
#include "bench/trace.h"
#include "kvtier/client.h"
#include "storage/ssd/directories.h"

namespace kvtier::bench {
namespace {

constexpr std::array kSegmentSizes = {MiB(1), MiB(32)};
constexpr TransferOptions kPatient{.timeout = std::chrono::minutes(5)};

// The measurements for one segment size. This process is the worker.
class Rig {
 public:
  // `region` is the worker's memory; `other` stands in for the arena in the baselines.
  Rig(TempDir dir, Bytes segment, SharedMemory region, SharedMemory other)
      : dir_(std::move(dir)),
        segment_(segment),
        prefix_(region.bytes().size()),
        memory_(std::move(region)),
        other_(std::move(other)),
        blocks_(prefix_ / segment) {
    std::iota(blocks_.begin(), blocks_.end(), 0);
    std::shuffle(blocks_.begin(), blocks_.end(), std::minstd_rand());
  }

  // Returns once the daemon is idle, with its arena touched, and the region is registered.
  absl::Status Restart(Bytes ram) {
    client_.reset();
    daemon_.reset();
    const auto flag = [](Bytes size) { return fmt::format("{}B", size.count()); };
    KVTIER_ASSIGN_OR_RETURN(
        daemon_, DaemonProcess::Start(dir_ / "run",
                                      {"--ram", flag(ram), "--ssd-dir", dir_ / "ssd", "--ssd",
                                       flag(prefix_ + prefix_ / 8 + MiB(8)), "--min-free", "0"}));
    client_.emplace(ClientOptions{.runtime_dir = dir_ / "run"});
    KVTIER_ASSIGN_OR_RETURN(
        space_, client_->Open({.model = "speed", .shape = {.tokens_per_segment = Tokens(256)}}));
    const Layout layout{static_cast<uint32_t>(blocks_.size()),
                        {{.block_stride = segment_, .run = segment_}}};
    KVTIER_ASSIGN_OR_RETURN(const Region region, client_->Register({memory_.buffer()}, layout));
    placements_.clear();
    for (const uint32_t block : blocks_)
      placements_.push_back(
          {static_cast<uint32_t>(placements_.size()), 0, region, {.blocks = {block}}});
    for (const Time deadline = Clock::now() + std::chrono::minutes(2); Clock::now() < deadline;
         std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
      KVTIER_ASSIGN_OR_RETURN(const v1::StatusReply status, daemon_->admin.Status());
      if (status.arena_touched_bytes() == ram.count()) break;
    }
    return absl::OkStatus();
  }

  // Under fresh keys. The write-behind finishes before the next measurement, untimed.
  absl::StatusOr<Sample> Publish() {
    keys_ = KeysOf({.ids = std::vector<uint64_t>(blocks_.size(), ++publishes_)});
    for (size_t position = 0; position < blocks_.size(); ++position)
      FillPayload(keys_span()[position], 0, BlockOf(position));
    absl::StatusOr<Sample> sample = TimeIt(&daemon_->process, [&] {
      const PublishResult result = client_->Publish(space_, keys_, placements_, kPatient).Wait();
      return !result.status.ok() || result.Count(Outcome::kStored) == blocks_.size()
                 ? result.status
                 : absl::InternalError("a publish was refused");
    });
    KVTIER_RETURN_IF_ERROR(daemon_->admin.Flush().status());
    return sample;
  }

  // Restores the latest publish, and fails unless `tier` served all of it and every byte is right.
  absl::StatusOr<Sample> Restore(Tier tier) {
    std::memset(memory_.bytes().data(), 0, prefix_.count());
    KVTIER_ASSIGN_OR_RETURN(const Sample sample, TimeIt(&daemon_->process, [&]() -> absl::Status {
                              const Lease lease = client_->Acquire(space_, keys_);
                              KVTIER_RETURN_IF_ERROR(lease.status());
                              if (lease.hit().PositionsIn(tier) != blocks_.size())
                                return Error(Code::kInternal, "the prefix is not all in {}",
                                             Name(tier));
                              return client_->Load(lease, placements_, kPatient).Wait().status;
                            }));
    for (size_t position = 0; position < blocks_.size(); ++position) {
      if (!IsPayload(keys_span()[position], 0, BlockOf(position)))
        return Error(Code::kDataLoss, "segment {} was not restored right", position);
    }
    return sample;
  }

  absl::StatusOr<Sample> Memcpy(bool to_worker) {
    return TimeIt(nullptr, [&] {
      for (size_t position = 0; position < blocks_.size(); ++position) {
        std::byte* in_region = BlockOf(position).data();
        std::byte* in_other = other_.bytes().data() + (segment_ * position).count();
        std::memcpy(to_worker ? in_region : in_other, to_worker ? in_other : in_region,
                    segment_.count());
      }
      return absl::OkStatus();
    });
  }

  absl::StatusOr<Sample> DirectRead() {
    return TimeIt(nullptr,
                  [&] { return ReadDirectly(dir_ / "ssd" + "/" + kDataFileName, other_.bytes()); });
  }

 private:
  KeySpan keys_span() const { return keys_; }
  std::span<std::byte> BlockOf(size_t position) const {
    return memory_.bytes().subspan((segment_ * blocks_[position]).count(), segment_.count());
  }

  const TempDir dir_;
  const Bytes segment_;
  const Bytes prefix_;
  const SharedMemory memory_;
  const SharedMemory other_;
  std::vector<uint32_t> blocks_;  // By position.
  std::optional<DaemonProcess> daemon_;
  std::optional<Client> client_;
  Namespace space_;
  std::vector<Placement> placements_;
  KeyChain keys_;
  uint64_t publishes_ = 0;
};

absl::Status MeasureSegmentSize(Rig& rig, Bytes segment, SpeedReport& report) {
  const auto compare = [&](const char* name, Measurement ours,
                           Measurement baseline) -> absl::Status {
    KVTIER_ASSIGN_OR_RETURN(report.comparisons.emplace_back(),
                            Compare(name, segment, report.pairs, ours, baseline));
    return absl::OkStatus();
  };
  // First, while the prefix lies at the start of the file, where the baseline reads.
  KVTIER_RETURN_IF_ERROR(rig.Restart(report.prefix));
  KVTIER_RETURN_IF_ERROR(rig.Publish().status());
  const auto restore_after_restart = [&]() -> absl::StatusOr<Sample> {
    KVTIER_RETURN_IF_ERROR(rig.Restart(report.prefix));
    return rig.Restore(Tier::kSsd);
  };
  KVTIER_RETURN_IF_ERROR(compare("ssd_restore_vs_direct_read", restore_after_restart,
                                 [&] { return rig.DirectRead(); }));

  KVTIER_RETURN_IF_ERROR(rig.Restart(report.prefix * 2));
  KVTIER_RETURN_IF_ERROR(compare(
      "publish_vs_memcpy", [&] { return rig.Publish(); },
      [&] { return rig.Memcpy(/*to_worker=*/false); }));
  return compare(
      "ram_restore_vs_memcpy", [&] { return rig.Restore(Tier::kRam); },
      [&] { return rig.Memcpy(/*to_worker=*/true); });
}

}  // namespace

std::map<std::string, double> SpeedReport::Ratios() const {
  std::map<std::string, double> lowest;
  for (const Comparison& comparison : comparisons) {
    double& ratio = lowest.emplace(comparison.name, comparison.ratio).first->second;
    ratio = std::min(ratio, comparison.ratio);
  }
  return lowest;
}

absl::StatusOr<SpeedReport> MeasureSpeed(const SpeedOptions& options) {
  if (options.prefix == Bytes(0) || options.prefix % kSegmentSizes.back() != Bytes(0)) {
    return Invalid("--prefix {} must be a multiple of {}", FormatSize(options.prefix),
                   FormatSize(kSegmentSizes.back()));
  }
  KVTIER_ASSIGN_OR_RETURN(const TempDir parent, TempDir::Create(options.dir));
  KVTIER_ASSIGN_OR_RETURN(const SharedMemory region, SharedMemory::Create(options.prefix));
  KVTIER_ASSIGN_OR_RETURN(const SharedMemory other, SharedMemory::Create(options.prefix));
  std::memset(other.bytes().data(), 1, other.bytes().size());
  SpeedReport report{options.prefix, options.pairs};
  for (const Bytes segment : kSegmentSizes) {
    KVTIER_ASSIGN_OR_RETURN(TempDir dir, TempDir::Create(parent.path()));
    Rig rig(std::move(dir), segment, region, other);
    KVTIER_RETURN_IF_ERROR(MeasureSegmentSize(rig, segment, report));
  }
  return report;
}

}  // namespace kvtier::bench
