#pragma once

#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/functional/function_ref.h"
#include "base/flow.h"
#include "daemon/cache/quota.h"
#include "policy/types.h"

namespace kvtier::daemon {

class Namespace;

// What tenants compete for. Bytes are counted for the first two. Many small segments run out of
// index rows or of metadata first, so entries are counted too: segments, the tree's nodes and
// notes.
enum class Resource : uint8_t { kRam, kSsd, kEntries };

template <typename Value>
using PerResource = EnumArray<Resource, 3, Value>;

// Only Tenants changes the fields up to `used`.
struct Tenant {
  Flow flow() const { return {static_cast<uint16_t>(id), static_cast<uint16_t>(quota.weight)}; }
  uint64_t ReserveOf(Resource resource) const;
  bool WouldPassLimit(Resource resource, uint64_t more) const;
  // The most that a new segment may bring its use to. While a lowered limit is being worked off,
  // the tenant only trades old segments for new ones, so that no one call evicts the whole
  // difference.
  uint64_t CeilingOf(Resource resource) const;
  bool has_transfers() const { return running > 0 || unwritten > Bytes(0); }
  // Lists cut an absurd name short, since they are made under the lock and repeat it.
  std::string ShortName() const;

  TenantId id{};
  std::string name;
  Quota quota;
  bool configured = false;
  bool active = false;
  UnixTime last_active{};
  PerResource<uint64_t> used;

  std::vector<Namespace*> spaces;  // Oldest first.
  Bytes unwritten;                 // Queued for the SSD, or being written.
  Bytes reading;
  Bytes expected_reads;  // That its running loads have not started yet.
  size_t running = 0;    // Its transfers that occupy RAM and will end by themselves.
  uint64_t write_turn = 0;
};

// A tenant's wish for more room.
struct Need {
  Tenant& tenant;
  Resource resource;
  uint64_t amount = 0;
  uint64_t unused = 0;  // What is free or being freed already, and counts towards everyone's share.
};

// Knows what each tenant uses, and decides whose segments make room for whom.
//
// A tenant's load is what it uses beyond its reserve, over its weight. Room is taken from the
// tenant with the highest load, so unused share is lent and then taken back. A tenant whose load is
// not above the mean loses nothing to another. One that has been idle for long keeps only its
// reserve.
class Tenants {
 public:
  // The tenants that may give up a segment, each given to the `Take` function in turn until that
  // returns true.
  using Take = absl::FunctionRef<bool(const Tenant&)>;

  Tenants(const Quotas& quotas, Duration idle_time);

  // Creates the tenant if need be. It lives while it has a namespace or a quota.
  Tenant& Named(std::string_view name);
  Tenant* Find(std::string_view name);
  void ForgetIfUnused(Tenant& tenant);
  void Configure(std::string_view name, const std::optional<Quota>& quota);
  void set_idle_time(Duration time) { idle_time_ = time; }

  void Add(Tenant& tenant, Resource resource, uint64_t amount);
  void Subtract(Tenant& tenant, Resource resource, uint64_t amount) {
    Add(tenant, resource, -amount);
  }
  void NoteActive(Tenant& tenant, UnixTime when, UnixTime now);
  // Finds the tenants that have become idle.
  void Tick(UnixTime now);

  // The idle tenants, longest idle first.
  void OfferIdle(Resource resource, Take take);
  // The active tenants that `need` may take from, other than its own, highest load first.
  void OfferActive(const Need& need, Take take);
  // The same for an operator, who may take from all.
  void OfferActive(Resource resource, Take take);
  // Whether the tenant uses no more than its part of what all tenants use, idle ones included.
  bool IsWithinShare(const Tenant& tenant, Resource resource);
  // Whether a tenant other than this one is active, and uses any tier.
  bool HasRival(const Tenant& tenant);

  // Orders the SSD's writes, lowest turn first, so that tenants share them by weight.
  uint64_t NextWriteTurn(Tenant& tenant, Bytes size) const;
  void NoteWriteStarted(uint64_t turn) { write_clock_ = std::max(write_clock_, turn); }

  // The default tenant is always among them.
  std::map<std::string, Tenant, std::less<>>& all() { return by_name_; }
  const std::map<std::string, Tenant, std::less<>>& all() const { return by_name_; }
  const std::vector<Tenant*>& configured() const { return configured_; }

 private:
  // A tenant's place among those that use more of a resource than their reserve.
  struct Place {
    bool operator<(const Place& other) const {
      return std::tie(active, order, id) < std::tie(other.active, other.order, other.id);
    }

    bool active = false;
    double order = 0;  // The time of its last activity if it is idle, and otherwise minus its load.
    TenantId id{};
    uint32_t weight = 0;  // Zero for no place.
    uint64_t excess = 0;
  };

  struct Sum {
    uint64_t excess = 0;
    uint64_t weight = 0;
  };

  struct Order {
    absl::btree_set<Place> places;
    Sum of_active;
    Sum of_all;
    std::vector<TenantId> stale;
  };

  struct Slot {
    Tenant* tenant = nullptr;
    PerResource<Place> place;
    PerResource<bool> is_stale;
  };

  void MarkStale(const Tenant& tenant, Resource resource);
  void MarkStale(const Tenant& tenant);
  // Places are brought up to date only when they are asked for, since use changes far more often.
  const Order& OrderOf(Resource resource);

  Duration idle_time_;
  std::map<std::string, Tenant, std::less<>> by_name_;
  std::vector<Tenant*> configured_;
  std::vector<Slot> slots_;  // By id.
  std::vector<TenantId> free_ids_;
  PerResource<Order> orders_;
  UnixTime next_tick_{};
  uint64_t write_clock_ = 0;
};

}  // namespace kvtier::daemon
