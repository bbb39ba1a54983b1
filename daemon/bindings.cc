#include "daemon/bindings.h"

#include <fmt/format.h>
#include <sys/socket.h>

#include <algorithm>

#include "base/errors.h"
#include "base/text.h"

namespace kvtier::daemon {

std::optional<Peer> Peer::Of(int socket) {
  ucred credentials{};
  socklen_t size = sizeof credentials;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &size) != 0) return std::nullopt;
  size = 0;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, nullptr, &size) != 0 && errno != ERANGE)
    return std::nullopt;
  std::vector<gid_t> groups(size / sizeof(gid_t));
  if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups.data(), &size) != 0) return std::nullopt;
  groups.push_back(credentials.gid);
  return Peer{credentials.pid, credentials.uid, std::move(groups)};
}

std::vector<std::string_view> Bindings::TenantsOf(const Peer& peer) const {
  std::vector<std::string_view> tenants;
  for (const auto& [name, members] : by_tenant_) {
    const std::set<gid_t>& groups = members.groups;
    if (members.users.contains(peer.user) ||
        std::ranges::any_of(peer.groups, [&](gid_t group) { return groups.contains(group); }))
      tenants.emplace_back(name);
  }
  return tenants;
}

absl::Status Bindings::Check(const std::optional<Peer>& peer, const std::string& tenant) const {
  if (empty()) return absl::OkStatus();
  if (!peer)
    return absl::PermissionDeniedError(
        "the socket's credentials cannot be read, and tenants are bound to users");
  const std::vector<std::string_view> own = TenantsOf(*peer);
  if (own.empty() ? !IsBound(tenant) : std::ranges::count(own, tenant) > 0) return absl::OkStatus();
  if (own.empty()) {
    return Error(Code::kPermissionDenied,
                 "the tenant is bound to other users than {}; use another, or ask the operator to "
                 "add this user to it",
                 peer->user);
  }
  std::vector<std::string> names;
  std::ranges::transform(own, std::back_inserter(names), Quoted);
  return Error(Code::kPermissionDenied,
               "user {} is bound to the tenant {}; set the worker's tenant to that", peer->user,
               fmt::join(names, " or "));
}

bool Bindings::HaveSameRights(const std::optional<Peer>& one,
                              const std::optional<Peer>& other) const {
  return empty() || (one && other && TenantsOf(*one) == TenantsOf(*other));
}

}  // namespace kvtier::daemon
