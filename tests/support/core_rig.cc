#include "tests/support/core_rig.h"

#include "base/overloaded.h"
#include "base/sha256.h"
#include "tests/support/checks.h"

namespace kvtier::daemon {
namespace {

constexpr size_t kKeyBytes = 32;
constexpr uint64_t kGarbage = 0xdead;

// Catch's own assertions are too slow for the inner loops.
void Expect(bool condition, const char* what) {
  if (!condition) FAIL(what);
}

std::string KeyOf(std::string prefix) {
  prefix.resize(kKeyBytes, '.');
  return prefix;
}

std::string PrefixOf(const std::string& key) { return key.substr(0, key.find('.')); }

KeyChain KeysOf(const std::string& chain, size_t from = 0) {
  KeyChain keys{.key_bytes = kKeyBytes};
  for (size_t length = from + 1; length <= chain.size(); ++length)
    keys.packed += KeyOf(chain.substr(0, length));
  return keys;
}

std::vector<uint64_t> PagesIn(const ExtentList& extents) {
  std::vector<uint64_t> pages;
  for (const Extent& extent : extents) {
    for (Bytes at = extent.offset; at < extent.end(); at += kPageSize)
      pages.push_back(at / kPageSize);
  }
  return pages;
}

std::vector<uint64_t> Get(const std::vector<uint64_t>& tier, const ExtentList& extents) {
  std::vector<uint64_t> content;
  for (const uint64_t page : PagesIn(extents)) content.push_back(tier.at(page));
  return content;
}

void Put(std::vector<uint64_t>& tier, const ExtentList& extents,
         const std::vector<uint64_t>& content) {
  const std::vector<uint64_t> pages = PagesIn(extents);
  Expect(pages.size() == content.size(), "the extents do not have the segment's size");
  for (size_t i = 0; i < pages.size(); ++i) tier.at(pages[i]) = content[i];
}

void Mark(std::vector<int>& users, const ExtentList& extents, bool writing, bool begin) {
  for (const uint64_t page : PagesIn(extents)) {
    if (begin)
      Expect(writing ? users.at(page) == 0 : users.at(page) >= 0,
             "two transfers collide on a page");
    users.at(page) += (writing ? -1 : 1) * (begin ? 1 : -1);
  }
}

std::optional<StoreId> StoreOf(const Order& order) {
  const auto* of_store = std::get_if<StoreOrder>(&order);
  return of_store == nullptr ? std::nullopt : std::optional(of_store->store);
}

template <typename Job>
const Job* JobOf(const Order& order) {
  return StoreOf(order) ? std::get_if<Job>(&std::get<StoreOrder>(order).job) : nullptr;
}

absl::Status Injected(bool fail) {
  return fail ? absl::InternalError("injected") : absl::OkStatus();
}

bool TakeOne(size_t& count) { return count > 0 && count-- > 0; }

}  // namespace

CacheConfig CoreRig::Pages(uint64_t ram, uint64_t ssd, size_t stores) {
  return CacheConfig::For(kPageSize * ram,
                          std::vector(ssd == 0 ? 0 : stores, StoreSize{kPageSize * ssd, MiB(64)}));
}

CoreRig::CoreRig(const CacheConfig& config, Shape shape)
    : config_(config), shape_(std::move(shape)) {
  for (const StoreSize& size : config.stores)
    disks_.push_back({std::vector<Page>(size.data / kPageSize)});
  Boot();
}

void CoreRig::Boot() {
  ram_.assign(config_.ram / kPageSize, kGarbage);
  ram_users_.assign(ram_.size(), 0);
  gpu_.assign(config_.gpu_pools, std::vector(config_.gpu / kPageSize, kGarbage));
  gpu_users_.assign(config_.gpu_pools, std::vector(config_.gpu / kPageSize, 0));
  cache_ = std::make_unique<Cache>(config_);
  cache_->AdvanceTo(now_);
  for (size_t store = 0; store < disks_.size(); ++store) OpenStore(store);
  Attach(kWorker);
}

void CoreRig::OpenStore(StoreId store, const std::function<void()>& after_row) {
  Disk& disk = disks_[store];
  ++recoveries;
  disk.users.assign(disk.pages.size(), 0);
  disk.uncommitted.clear();
  disk.committed = 0;
  const auto scan = [&](const RecordFilters& filters) {
    std::set<NamespaceRow> used;
    filters.offer_learned(disk.learned);
    for (const auto& [row, record] : disk.namespaces) filters.offer_namespace(record);
    std::erase_if(disk.segments, [&](const auto& entry) {
      const bool kept = filters.keep_segment(entry.second);
      // Another store may have taken the segment over since.
      Expect(kept || disks_.size() > 1, "recovery refuses a committed row");
      if (kept) used.insert(entry.second.space);
      after_row();
      return !kept;
    });
    std::erase_if(disk.namespaces, [&](const auto& entry) { return !used.contains(entry.first); });
    return absl::OkStatus();
  };
  Must(cache_->Recover(store, scan, kPageSize * disk.pages.size(), can_punch));
}

void CoreRig::CloseStore(StoreId store) {
  cache_->DetachStore(store, absl::UnavailableError("closed"));
  while (!cache_->StoreIsIdle(store)) Expect(Step(), "a closed store never comes to rest");
  Collect();
  std::erase_if(waiting_, [&](const Order& order) { return StoreOf(order) == store; });
  while (cache_->ForgetStore(store)) {
  }
}

void CoreRig::Attach(WorkerId worker, std::optional<std::string> tenant) {
  if (tenants_.contains(worker)) tenant = tenants_[worker];
  Must(cache_->OpenNamespace(
      worker,
      {.digest = SpaceOf(worker), .model = "model", .shape = shape_, .tenant = std::move(tenant)}));
}

void CoreRig::AttachAs(WorkerId worker, const std::string& tenant) {
  cache_->DetachWorker(worker);
  tenants_[worker] = tenant;
  Attach(worker);
}

Digest CoreRig::SpaceOf(WorkerId worker) const {
  return tenants_.contains(worker) ? Sha256(tenants_.at(worker)) : Digest{};
}

TenantStatus CoreRig::TenantNamed(const std::string& name) const {
  const std::vector<TenantStatus> all = cache_->ListTenants();
  const auto found = std::ranges::find(all, name, &TenantStatus::name);
  return found == all.end() ? TenantStatus() : *found;
}

void CoreRig::Crash() {
  Collect();
  for (const Order& order : waiting_) {
    if (const auto* torn = JobOf<WriteSegment>(order))
      disks_[*StoreOf(order)].pages.at(PagesIn(torn->ssd).front()) = kGarbage;
  }
  waiting_.clear();
  Boot();
}

void CoreRig::LoseStore(StoreId store) {
  disks_[store] = {std::vector<Page>(disks_[store].pages.size())};
  Crash();
}

bool CoreRig::Fails(StoreId store, size_t& to_fail) const {
  return failing_store == store || TakeOne(to_fail);
}

void CoreRig::Wait(Duration time) {
  cache_->AdvanceTo(now_ += time);
  Collect();
}

std::vector<CoreRig::Page> CoreRig::Content(const std::string& key, uint32_t slot) const {
  std::vector<Page> content(pages_of(PrefixOf(key)) * (slot > 0 ? state_pages : 1));
  for (size_t page = 0; page < content.size(); ++page)
    content[page] = std::hash<std::string>()(key) + (slot << 16) + page;
  return content;
}

std::vector<CoreRig::Page> CoreRig::Content(const Call& call, const SegmentRef& segment) const {
  uint32_t slot =
      shape_.groups[segment.group].replicated ? call.shard / shape_.tensor_parallel : call.shard;
  for (uint32_t group = 0; group < segment.group; ++group)
    slot += shape_.groups[group].replicated ? shape_.pipeline_parallel : shape_.shards();
  return Content(KeyOf(call.chain.substr(0, segment.position + 1)), slot);
}

CoreRig::Call CoreRig::CallFor(const std::string& chain, Part part) const {
  Call call{.chain = chain, .shard = part.shard, .pool = part.site.pool};
  for (uint32_t position = part.from; position < std::min<size_t>(part.to, chain.size());
       ++position) {
    const uint64_t pages =
        pages_of(chain.substr(0, position + 1)) * (part.group > 0 ? state_pages : 1);
    call.segments.push_back({position, part.group, kPageSize * pages - Bytes(1)});
  }
  return call;
}

absl::StatusOr<TransferId> CoreRig::StartPublish(const std::string& chain, Part part) {
  const TransferId id{++last_id_};
  std::vector<SegmentRef> segments = (calls_[id] = CallFor(chain, part)).segments;
  for (SegmentRef& segment : segments) segment.position -= part.chain_from;
  const KeyChain keys = KeysOf(chain, part.chain_from);
  std::deque<std::string> texts;
  std::vector<PlacedNote> notes;
  for (uint32_t position = 0; part.with_notes && position < keys.size(); ++position)
    notes.push_back(
        {position, texts.emplace_back("note of " + std::string(KeySpan(keys)[position]))});
  KVTIER_RETURN_IF_ERROR(cache_->StartPublish({id,
                                               part.worker,
                                               {SpaceOf(part.worker), keys},
                                               part.shard,
                                               segments,
                                               now_ + std::chrono::minutes(1),
                                               "placements",
                                               {.numa_node = part.site.numa_node},
                                               notes}));
  Collect();
  return id;
}

absl::StatusOr<TransferId> CoreRig::StartLoad(const std::string& chain, LeaseId lease, Part part) {
  const TransferId id{++last_id_};
  KVTIER_RETURN_IF_ERROR(cache_->StartLoad({id, part.worker, lease, part.shard,
                                            (calls_[id] = CallFor(chain, part)).segments, part.site,
                                            part.in_one_batch}));
  Collect();
  return id;
}

absl::StatusOr<TransferId> CoreRig::StartView(const std::string& chain, LeaseId lease, Part part) {
  const TransferId id{++last_id_};
  calls_[id] = {chain, part.shard};
  KVTIER_RETURN_IF_ERROR(cache_->StartView({id, part.worker, lease, part.shard, part.from}));
  Collect();
  return id;
}

TransferId CoreRig::StartFlush() {
  const TransferId id{++last_id_};
  cache_->StartFlush(id);
  Collect();
  return id;
}

TransferId CoreRig::StartResize(const StoreSize& size, bool give_back, StoreId store) {
  const TransferId id{++last_id_};
  cache_->StartResize(id, store, size, give_back ? Reclaim::kAll : Reclaim::kExcess);
  Collect();
  return id;
}

Acquired CoreRig::Acquire(const std::string& chain, uint32_t have, std::string_view request_id,
                          WorkerId worker, const LoaderPools& pools) {
  const KeyChain keys = KeysOf(chain);
  Acquired acquired = Must(cache_->Acquire({worker,
                                            {SpaceOf(worker), keys},
                                            have,
                                            request_id,
                                            std::chrono::seconds(30),
                                            LeaseId{++last_id_},
                                            pools,
                                            numa_node}));
  Collect();
  return acquired;
}

Hit CoreRig::Probe(const std::string& chain, uint32_t have, const LoaderPools& pools) {
  return Must(cache_->Probe(kWorker, {SpaceOf(kWorker), KeysOf(chain)}, have, pools));
}

uint32_t CoreRig::LengthFor(WorkerId worker, const std::string& chain) {
  return Must(cache_->Probe(worker, {SpaceOf(worker), KeysOf(chain)}, 0)).length;
}

void CoreRig::Collect() {
  do {
    for (Order& order : cache_->TakeOrders()) Accept(std::move(order));
  } while (cache_->has_backlog());
}

void CoreRig::Accept(Order order) {
  if (const auto* change = JobOf<ChangeIndex>(order)) {
    std::vector<IndexChange>& uncommitted = disks_[*StoreOf(order)].uncommitted;
    if (uncommitted.empty()) waiting_.emplace_back(StoreOrder{*StoreOf(order), CommitIndex{}});
    uncommitted.push_back(change->change);
  } else if (const auto* notice = std::get_if<Notice>(&order);
             notice != nullptr && !std::holds_alternative<PublishStaged>(notice->event)) {
    const auto expect_copied = [&](uint32_t length) {
      const Call& call = calls_.at(notice->transfer);
      for (size_t i = 0; i < call.segments.size(); ++i) {
        Expect(call.segments[i].position >= length || call.copied.contains(i),
               "a load claims a segment that it did not copy");
      }
    };
    if (const auto* progress = std::get_if<LoadProgress>(&notice->event))
      return expect_copied(progress->copied_length);
    if (const auto* finished = std::get_if<LoadFinished>(&notice->event))
      expect_copied(finished->valid_length);
    if (std::holds_alternative<Abandoned>(notice->event)) return;
    for (const Order& open : waiting_) {
      const auto* copy = std::get_if<CopySegments>(&open);
      Expect(copy == nullptr || copy->transfer != notice->transfer,
             "a transfer finished under a running copy");
    }
    Expect(results_.emplace(notice->transfer, notice->event).second, "a transfer finished twice");
  } else if (JobOf<CommitIndex>(order) == nullptr && !std::holds_alternative<ViewClosed>(order)) {
    Occupy(order, true);
    waiting_.push_back(std::move(order));
  }
}

void CoreRig::Occupy(const Order& order, bool begin) {
  if (const auto* read = JobOf<ReadSegment>(order)) {
    Mark(disks_[*StoreOf(order)].users, read->ssd, false, begin);
    Mark(ram_users_, read->ram, true, begin);
  } else if (const auto* write = JobOf<WriteSegment>(order)) {
    Mark(ram_users_, write->ram, false, begin);
    Mark(disks_[*StoreOf(order)].users, write->ssd, true, begin);
  } else if (const auto* resize = JobOf<ResizeStore>(order)) {
    Mark(disks_[*StoreOf(order)].users, resize->holes, true, begin);
  } else if (const auto* copy = std::get_if<CopySegments>(&order)) {
    for (const CopyItem& item : copy->items)
      Mark(item.tier == Tier::kGpu ? gpu_users_[*calls_.at(copy->transfer).pool] : ram_users_,
           item.extents, copy->direction == Direction::kFromWorker, begin);
  } else if (const auto* promotion = std::get_if<PromoteSegment>(&order)) {
    Mark(ram_users_, promotion->ram, false, begin);
    Mark(gpu_users_[promotion->pool], promotion->gpu, true, begin);
  }
}

bool CoreRig::Step(size_t choice) {
  Collect();
  std::vector<size_t> ready;
  // As in the daemon, a commit that keeps failing is tried again only after a while.
  const bool resting = now_ < next_failing_commit_;
  for (size_t i = 0; i < waiting_.size(); ++i) {
    const bool held_back = (stall_writes && JobOf<WriteSegment>(waiting_[i]) != nullptr) ||
                           (hung_store && StoreOf(waiting_[i]) == hung_store) ||
                           (resting && failing_store == StoreOf(waiting_[i]) &&
                            JobOf<CommitIndex>(waiting_[i]) != nullptr) ||
                           (!confirm && std::holds_alternative<Notice>(waiting_[i]));
    if (!held_back) ready.push_back(i);
  }
  if (ready.empty()) return false;
  const auto chosen = waiting_.begin() + ready[choice % ready.size()];
  const Order order = std::move(*chosen);
  waiting_.erase(chosen);
  Occupy(order, false);
  std::visit(Overloaded{[&](const Notice& staged) { cache_->Confirm(staged.transfer); },

                        [](const ViewClosed&) {}, [&](const auto& transfer) { Finish(transfer); }},
             order);
  Collect();
  return true;
}

void CoreRig::Settle() {
  for (size_t steps = 0; Step(); ++steps) Expect(steps < 100000, "the core never comes to rest");
}

void CoreRig::Finish(const StoreOrder& order) {
  const StoreId store = order.store;
  std::visit(Overloaded{[&](const CommitIndex&) { Commit(store); }, [](const ChangeIndex&) {},
                        [&](const ProbeStore&) {
                          ++probes;
                          cache_->Complete(ProbeDone{store, Injected(Fails(store, reads_to_fail))});
                        },
                        [&](const ResizeStore& resize) {
                          Put(disks_[store].pages, resize.holes,
                              std::vector(PagesIn(resize.holes).size(), kGarbage));
                          cache_->Complete(ResizeDone{store});
                        },
                        [&](const auto& transfer) { Finish(store, transfer); }},
             order.job);
}

void CoreRig::Finish(StoreId store, const ReadSegment& order) {
  ++reads;
  const Disk& disk = disks_[store];
  std::vector<Page> pages = Get(disk.pages, order.ssd);
  if (pages.size() < PagesIn(order.ram).size())
    pages.push_back(Content(order.identity.key, order.identity.slot).back());
  Put(ram_, order.ram, pages);
  const bool right = Get(ram_, order.ram) == Content(order.identity.key, order.identity.slot);
  Expect(right || disk.damaged_pages.contains(PagesIn(order.ssd).front()),
         "the SSD lost a segment that nobody damaged");
  const bool fail = Fails(store, reads_to_fail);
  cache_->Complete(
      ReadDone{order.segment, fail || right ? Injected(fail) : absl::DataLossError("damaged")});
}

void CoreRig::Finish(StoreId store, const WriteSegment& order) {
  ++writes;
  Disk& disk = disks_[store];
  Expect(Get(ram_, order.ram) == Content(order.identity.key, order.identity.slot),
         "a write takes wrong pages from RAM");
  for (const uint64_t page : PagesIn(order.ssd)) disk.damaged_pages.erase(page);
  const bool fail = Fails(store, writes_to_fail);
  Put(disk.pages, order.ssd,
      fail ? std::vector(PagesIn(order.ssd).size(), kGarbage) : Get(ram_, order.ram));
  for (const auto& [row, record] : disk.segments) {
    for (const Extent& listed : record.extents) {
      for (const Extent& written : order.ssd)
        Expect(listed.end() <= written.offset || written.end() <= listed.offset,
               "a write lands on a committed row's pages");
    }
  }
  cache_->Complete(WriteDone{order.segment, Injected(fail), 0,
                             encodes && TotalSize(order.ssd) > kPageSize ? kPageSize : Bytes(0)});
}

void CoreRig::Finish(StoreId store, const MoveExtents& order) {
  Disk& disk = disks_[store];
  for (const auto& [from, to] : order.moves) {
    Put(disk.pages, to, Get(disk.pages, from));
    if (disk.damaged_pages.contains(PagesIn(from).front()))
      disk.damaged_pages.insert(PagesIn(to).front());
  }
  cache_->Complete(ResizeDone{store});
}

void CoreRig::Finish(const CopySegments& order) {
  Call& call = calls_.at(order.transfer);
  if (TakeOne(copies_to_fail))
    return cache_->Complete(CopyDone{order.transfer, order.batch, false, call.pool});
  ++batches;
  for (const CopyItem& item : order.items) {
    ++copies;
    const std::vector<Page> content = Content(call, call.segments.at(item.request_index));
    if (order.direction == Direction::kFromWorker) Put(ram_, item.extents, content);
    Expect(Get(item.tier == Tier::kGpu ? gpu_[*call.pool] : ram_, item.extents) == content,
           "a load delivers wrong pages");
    call.copied.insert(item.request_index);
  }
  cache_->Complete(CopyDone{order.transfer, order.batch, true});
}

void CoreRig::Finish(const PromoteSegment& order) {
  const bool succeeded = !TakeOne(copies_to_fail);
  if (succeeded) Put(gpu_[order.pool], order.gpu, Get(ram_, order.ram));
  cache_->Complete(PromotionDone{order.pool, order.segment, succeeded});
}

void CoreRig::Commit(StoreId store) {
  Disk& disk = disks_[store];
  if (Fails(store, commits_to_fail)) {
    waiting_.emplace_back(StoreOrder{store, CommitIndex{}});
    next_failing_commit_ = now_ + std::chrono::seconds(1);
    return cache_->Complete(CommitDone{store, Injected(true), disk.committed});
  }
  for (const IndexChange& change : disk.uncommitted) {
    std::visit(
        Overloaded{
            [&](const NamespaceRecord& record) {
              NamespaceRecord& listed = disk.namespaces[record.row];
              Expect(listed.model.empty() || (record.tenant && !listed.tenant),
                     "a row id is reused");
              listed = record;
            },
            [&](const SegmentRecord& record) {
              Expect(disk.namespaces.contains(record.space), "a row has no namespace");
              Expect(disk.segments.emplace(record.row, record).second, "a row id is reused");
            },
            [&](const SetParent& link) { disk.segments.at(link.row).parent = link.parent; },
            [&](const SetPin& pin) { disk.segments.at(pin.row).pinned = pin.pinned; },
            [&](const SetExtents& move) { disk.segments.at(move.row).extents = move.extents; },
            [&](const SetNote& note) { disk.segments.at(note.row).note = note.note; },
            [&](const SetUsage& use) { disk.segments.at(use.row).usage = use.usage; },
            [&](const SetLearned& state) { disk.learned = state.learned; },
            [&](NamespaceRow row) {
              Expect(disk.namespaces.erase(row) == 1, "an unknown row is erased");
            },
            [&](SegmentRow row) {
              Expect(disk.segments.erase(row) == 1, "an unknown row is erased");
            }},
        change);
  }
  Bytes cost;
  for (const auto& [row, record] : disk.namespaces) cost += IndexCost(record);
  for (const auto& [row, record] : disk.segments)
    cost += IndexCost(record.key.size(), record.extents.size()) +
            (record.note.empty() ? Bytes(0) : NoteCost(record.note.size()));
  // A segment that is moved can be split, which its row is charged for afterwards.
  Expect(cost <= config_.stores[store].index || !can_punch, "the index is over its budget");
  disk.committed += std::exchange(disk.uncommitted, {}).size();
  cache_->Complete(CommitDone{store, absl::OkStatus(), disk.committed});
}

void CoreRig::CheckView(TransferId view) {
  for (const ViewedSegment& segment : std::get<ViewReady>(results_.at(view)).segments) {
    Expect(Get(ram_, segment.extents) == Content(calls_.at(view), segment.ref),
           "an open view shows wrong pages");
  }
}

std::vector<Outcome> CoreRig::Publish(const std::string& chain, Part part) {
  const TransferId id = Must(StartPublish(chain, part));
  Settle();
  return ResultOf<PublishFinished>(id).value().outcomes;
}

LoadFinished CoreRig::Restore(const std::string& chain, Site site) {
  const Acquired acquired = Acquire(chain, 0, "", kWorker, {site.pool});
  if (acquired.hit.length == 0) return {};
  const TransferId id =
      Must(StartLoad(chain, acquired.lease, {.to = acquired.hit.length, .site = site}));
  Settle();
  cache_->Release(kWorker, acquired.lease);
  return ResultOf<LoadFinished>(id).value();
}

void CoreRig::DamageOnSsd(const std::string& key) {
  for (Disk& disk : disks_) {
    for (const auto& [row, record] : disk.segments) {
      if (record.key != KeyOf(key)) continue;
      const uint64_t page = PagesIn(record.extents).front();
      disk.pages.at(page) = kGarbage;
      disk.damaged_pages.insert(page);
    }
  }
}

SegmentRecord& CoreRig::RowOf(const std::string& key) {
  auto& rows = disks_.front().segments;
  const auto found =
      std::ranges::find_if(rows, [&](const auto& row) { return row.second.key == KeyOf(key); });
  REQUIRE(found != rows.end());
  return found->second;
}

std::map<std::string, std::string> CoreRig::Indexed(std::optional<StoreId> store) const {
  std::map<std::string, std::string> keys;
  for (size_t id = 0; id < disks_.size(); ++id) {
    for (const auto& [row, record] : disks_[id].segments) {
      if (store.value_or(id) == id) keys[PrefixOf(record.key)] = PrefixOf(record.parent);
    }
  }
  return keys;
}

}  // namespace kvtier::daemon
