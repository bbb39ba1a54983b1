#include "client/cli/listing_commands.h"

#include "base/errors.h"
#include "client/cli/listing.h"
#include "client/cli/names.h"

namespace kvtier {
namespace {

absl::Status ShowListing(const std::string& runtime_dir, const ListFilter& filter, bool json) {
  KVTIER_ASSIGN_OR_RETURN(const Admin admin, Admin::Connect(runtime_dir));
  KVTIER_ASSIGN_OR_RETURN(const v1::ListReply list, admin.List());
  WarnOfUnknownNames(list, filter);
  const Listing listing = Summarize(list, filter);
  fmt::print("{}", json ? ListingJson(listing) + "\n" : ListingText(listing));
  return absl::OkStatus();
}

// A daemon's first frame covers all the time since it started.
absl::Status ShowTop(const LiveOptions& options, const ListFilter& filter) {
  v1::ListReply earlier;
  std::optional<Time> earlier_time;
  return ShowLive(options, [&](const Admin& admin, Screen screen) -> absl::StatusOr<std::string> {
    const Time asked = Clock::now();
    KVTIER_ASSIGN_OR_RETURN(const v1::StatusReply status, admin.Status());
    KVTIER_ASSIGN_OR_RETURN(v1::ListReply list, admin.List());
    const Time now = Clock::now();
    const bool same_daemon =
        earlier_time && status.uptime_seconds() > Seconds(asked - *earlier_time);
    const Listing listing =
        same_daemon ? Summarize(CountsSince(list, earlier), filter, Seconds(now - *earlier_time))
                    : Summarize(list, filter, status.uptime_seconds());
    earlier = std::move(list);
    earlier_time = now;
    return options.json ? ListingJson(listing) + "\n" : TopText(listing, status, screen);
  });
}

}  // namespace

ListingCommands::ListingCommands(Command& program)
    : ls(program.Subcommand("ls", "List the tenants, models, namespaces and workers")),
      top(program.Subcommand("top", "Show the same as ls, live and with rates")) {
  for (Command* command : {&ls, &top}) {
    command->Option("--tenant", tenant_, kTenantFlagHelp);
    command->Option("--model", model_, "This model alone");
  }
  top.Option("--interval-seconds", interval_seconds_, 1, 3600, "The time between frames");
  top.Option("--frames", frames_, 1, UINT64_MAX, "Stop after this many");
}

int ListingCommands::Run(const std::string& runtime_dir, bool json) const {
  const Command& command = ls.chosen() ? ls : top;
  ListFilter filter;
  if (command.given("--tenant")) filter.tenant = tenant_;
  if (command.given("--model")) filter.model = model_;
  if (filter.model && model_.empty()) return command.UsageError(Invalid("--model is empty"));
  return command.Finish(ls.chosen()
                            ? ShowListing(runtime_dir, filter, json)
                            : ShowTop({runtime_dir, json, interval_seconds_, frames_}, filter));
}

}  // namespace kvtier
