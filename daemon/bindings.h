// Which processes may use which tenants.
#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace kvtier::daemon {

// The process at the other end of a Unix socket, as it was when it connected.
struct Peer {
  // No value if the kernel does not say, as for a socket that has been closed.
  static std::optional<Peer> Of(int socket);

  pid_t pid = 0;
  uid_t user = 0;
  std::vector<gid_t> groups;  // The primary one too.
};

// A process that is one of these users, or in one of these groups.
struct Members {
  bool operator==(const Members&) const = default;

  std::set<uid_t> users;
  std::set<gid_t> groups;
};

// A bound tenant is for its members only, and a member of any bound tenant may use only the tenants
// that it is a member of. All other processes share all other tenants. An unknown peer may use
// none, unless nothing is bound.
class Bindings {
 public:
  void Bind(const std::string& tenant, Members members) { by_tenant_[tenant] = std::move(members); }
  bool empty() const { return by_tenant_.empty(); }
  bool IsBound(const std::string& tenant) const { return by_tenant_.contains(tenant); }

  // The error names no tenant but the peer's own.
  absl::Status Check(const std::optional<Peer>& peer, const std::string& tenant) const;
  bool HaveSameRights(const std::optional<Peer>& one, const std::optional<Peer>& other) const;

  bool operator==(const Bindings&) const = default;

 private:
  std::vector<std::string_view> TenantsOf(const Peer& peer) const;

  std::map<std::string, Members> by_tenant_;
};

}  // namespace kvtier::daemon
