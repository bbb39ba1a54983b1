#include "client/cli/upkeep.h"

#include <unistd.h>

#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "base/errors.h"
#include "base/text.h"
#include "client/cli/listing.h"
#include "client/cli/names.h"
#include "client/cli/output.h"

namespace kvtier {
namespace {

std::string RemovalText(const v1::Removal& removal) {
  std::string text = fmt::format(
      "Removed {} segments. Freed {} of RAM{} and {} of the SSD tier; the file system got {} "
      "back.\n",
      removal.segments(), Size(removal.ram_freed_bytes()),
      removal.gpu_freed_bytes() == 0
          ? ""
          : fmt::format(", {} of the GPU tier", Size(removal.gpu_freed_bytes())),
      Size(removal.ssd_freed_bytes()), Size(removal.disk_freed_bytes()));
  if (removal.spared_bytes() > 0)
    text += fmt::format("Spared {} that is in use or pinned.\n", Size(removal.spared_bytes()));
  return text;
}

bool IsConfirmed(const std::string& danger) {
  fmt::print(stderr, "This {}. Go on? [y/N] ", danger);
  std::string answer;
  std::getline(std::cin, answer);
  absl::StripAsciiWhitespace(&answer);
  absl::AsciiStrToLower(&answer);
  return answer == "y" || answer == "yes";
}

}  // namespace

UpkeepCommands::UpkeepCommands(Command& program)
    : prune_(program.Subcommand(
          "prune", "Remove what is idle, or the least valuable, and give its disk space back")),
      clear_(program.Subcommand("clear", "Remove everything, pins too; workers go on")),
      invalidate_(program.Subcommand(
          "invalidate",
          "Remove a model's KV after new weights, and refuse its workers until they open it anew")),
      pin_(program.Subcommand("pin", "Keep what is stored of a model or a prefix from eviction")),
      unpin_(program.Subcommand("unpin", "Let it be evicted again")),
      limits_(program.Subcommand(
          "limits", "Show or change the SSD's budget or a tenant's limits, until a restart")) {
  for (Command* command : {&prune_, &clear_, &pin_, &unpin_}) {
    command->Option("--model", model_, "This model alone, as kvtier status names it");
    command->Option("--tenant", tenant_, kTenantFlagHelp);
  }
  limits_.Option("--tenant", tenant_,
                 "The tenant whose limits to show or change; \"\" is the default tenant");
  invalidate_.Option("MODEL,--model", model_, "As kvtier status names it", Command::kRequired);
  prune_.Option("--idle-seconds", idle_seconds_, 0, UINT32_MAX,
                "Remove what has not been used for this long");
  prune_.Option("--to", to_, "Instead, evict until the slowest tier holds no more than this");
  for (Command* command : {&pin_, &unpin_})
    command->Option("--key", key_, "The prefix that ends with this key, in hexadecimal");
  limits_.Option("--ssd", ssd_, "The new budget");
  limits_.Option("--min-free", min_free_, "The new space to leave free on the disk");
  for (Command* command : commands())
    command->Flag("-y,--yes", yes_, "Do not ask before removing anything");
}

absl::Status UpkeepCommands::CheckFlags() {
  if (prune_.given("--to") && (prune_.given("--model") || prune_.given("--idle-seconds")))
    return Invalid("--to goes with neither --model nor --idle-seconds");
  // An unset shell variable must not widen a command to everything.
  for (const Command* command : {&prune_, &clear_, &invalidate_, &pin_, &unpin_}) {
    if (command->given("--model") && model_.empty()) return Invalid("--model is empty");
  }
  if (pin_.chosen() && model_.empty() && key_.empty() && !NamedTenant())
    return Invalid("pin needs --model, --key or --tenant");
  if (NamedTenant() && (limits_.given("--ssd") || limits_.given("--min-free")))
    return Invalid("--ssd and --min-free are for the whole daemon; for a tenant, use --ssd-limit");
  if ((pin_.given("--key") || unpin_.given("--key")) &&
      (key_.empty() || key_.size() % 2 != 0 || !std::ranges::all_of(key_, absl::ascii_isxdigit)))
    return Invalid("--key {} is not pairs of hexadecimal digits", Quoted(key_));
  return tenant_limits_.Parse(NamedTenant());
}

std::optional<std::string> UpkeepCommands::NamedTenant() const {
  for (const Command* command : {&prune_, &clear_, &pin_, &unpin_, &limits_}) {
    if (command->given("--tenant")) return tenant_;
  }
  return std::nullopt;
}

std::string UpkeepCommands::Danger(const v1::StatusReply& status, const v1::ListReply& list) const {
  const std::string of_tenant = NamedTenant() ? " of " + TenantPhrase(tenant_) : "";
  const std::string whose = (model_.empty() ? "every model" : Quoted(model_)) + of_tenant;
  if (clear_.chosen()) return "removes all that is stored of " + whose;
  if (invalidate_.chosen())
    return "removes all that is stored of " + whose + ", and refuses its running workers";
  if (prune_.given("--to")) return "evicts all but " + FormatSize(to_) + of_tenant;
  if (prune_.chosen())
    return fmt::format("removes what has been idle for {} s, of {}", idle_seconds_, whose);
  if (limits_.given("--tenant")) return tenant_limits_.Danger(list);
  if (limits_.given("--ssd") && ssd_ < Bytes(status.ssd().budget_bytes()))
    return fmt::format("shrinks the SSD tier, which holds {}, to {}",
                       Size(TierIn(status, Tier::kSsd).used_bytes()), FormatSize(ssd_));
  return "";
}

int UpkeepCommands::Run(const Admin& admin, bool json) {
  if (const absl::Status usable = CheckFlags(); !usable.ok()) return prune_.UsageError(usable);
  const absl::StatusOr<v1::StatusReply> status = admin.Status();
  if (!status.ok()) return prune_.Finish(status.status());
  if (!model_.empty() && std::ranges::count(status->models(), model_) == 0)
    fmt::print(stderr, "kvtier: nothing of {} is stored or open; kvtier status lists the models\n",
               Quoted(model_));
  // This call also stops at an older daemon, which would apply the command to every tenant.
  const absl::StatusOr<v1::ListReply> list = NamedTenant() ? admin.List() : v1::ListReply();
  if (!list.ok()) return prune_.Finish(list.status());
  WarnOfUnknownNames(*list, {.tenant = NamedTenant()});
  if (const std::string danger = Danger(*status, *list); !danger.empty() && !yes_) {
    if (isatty(STDIN_FILENO) == 0)
      return prune_.UsageError(Invalid("this {}; add --yes to go on", danger));
    if (!IsConfirmed(danger)) return prune_.Finish(absl::CancelledError("nothing was changed"));
  }
  if (limits_.given("--tenant")) return prune_.Finish(tenant_limits_.Apply(admin, json));
  if (limits_.chosen()) return prune_.Finish(SetLimits(admin, json));
  return prune_.Finish(pin_.chosen() || unpin_.chosen() ? Pin(admin, json) : Remove(admin, json));
}

absl::Status UpkeepCommands::Remove(const Admin& admin, bool json) const {
  v1::PruneRequest prune;
  prune.set_model(model_);
  if (NamedTenant()) prune.set_tenant(tenant_);
  prune_.given("--to") ? prune.set_to_bytes(to_.count()) : prune.set_idle_seconds(idle_seconds_);
  KVTIER_ASSIGN_OR_RETURN(const v1::Removal removal, prune_.chosen() ? admin.Prune(prune)
                                                     : clear_.chosen()
                                                         ? admin.Clear(model_, NamedTenant())
                                                         : admin.Invalidate(model_));
  fmt::print("{}", json ? ToJson(removal) + "\n" : RemovalText(removal));
  return absl::OkStatus();
}

absl::Status UpkeepCommands::Pin(const Admin& admin, bool json) const {
  v1::PinRequest request;
  request.set_model(model_);
  if (NamedTenant()) request.set_tenant(tenant_);
  request.set_key(absl::HexStringToBytes(key_));
  request.set_unpin(unpin_.chosen());
  KVTIER_ASSIGN_OR_RETURN(const v1::PinReply reply, admin.Pin(request));
  fmt::print("{}\n", json ? ToJson(reply)
                          : fmt::format("{} {} segments ({}); {} is pinned in all.",
                                        request.unpin() ? "Unpinned" : "Pinned", reply.segments(),
                                        Size(reply.bytes()), Size(reply.pinned_bytes())));
  return absl::OkStatus();
}

absl::Status UpkeepCommands::SetLimits(const Admin& admin, bool json) const {
  v1::SetLimitsRequest request;
  if (limits_.given("--ssd")) request.set_ssd_bytes(ssd_.count());
  if (limits_.given("--min-free")) request.set_min_free_bytes(min_free_.count());
  KVTIER_ASSIGN_OR_RETURN(const v1::LimitsReply reply, admin.SetLimits(request));
  if (json) {
    fmt::print("{}\n", ToJson(reply));
    return absl::OkStatus();
  }
  if (reply.has_removal()) fmt::print("{}", RemovalText(reply.removal()));
  fmt::print("SSD budget {}, of which {} is on the disk; reserve {}.\n", Size(reply.ssd_bytes()),
             Size(reply.disk_bytes()), Size(reply.min_free_bytes()));
  return absl::OkStatus();
}

}  // namespace kvtier
