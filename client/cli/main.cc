#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <span>

#include "base/command_line.h"
#include "base/errors.h"
#include "base/runtime_dir.h"
#include "client/admin.h"
#include "client/cli/listing_commands.h"
#include "client/cli/live.h"
#include "client/cli/output.h"
#include "client/cli/record.h"
#include "client/cli/upkeep.h"

namespace kvtier {
namespace {

struct Options {
  std::string runtime_dir = DefaultRuntimeDir();
  std::string config;
  bool json = false;
  bool watch = false;
  uint64_t flush_seconds = 600;
  uint64_t decisions = 30;
  RecordOptions record;
};

absl::Status ShowStatus(const Admin& admin, const Options& options) {
  KVTIER_ASSIGN_OR_RETURN(const v1::StatusReply status, admin.Status());
  fmt::print("{}", options.json ? ToJson(status) + "\n" : StatusText(status));
  return absl::OkStatus();
}

absl::Status WatchStatus(const Options& options) {
  return ShowLive({.runtime_dir = options.runtime_dir, .json = options.json},
                  [&](const Admin& admin, Screen) -> absl::StatusOr<std::string> {
                    KVTIER_ASSIGN_OR_RETURN(const v1::StatusReply status, admin.Status());
                    return options.json ? ToJson(status, /*one_line=*/true) + "\n"
                                        : StatusText(status);
                  });
}

absl::StatusOr<ExitCode> Check(const Admin& admin, const Options& options) {
  KVTIER_ASSIGN_OR_RETURN(const v1::CheckReply check, admin.Check());
  fmt::print("{}", options.json ? ToJson(check) + "\n" : CheckText(check));
  if (check.verdict() == "pass") return kExitSuccess;
  return check.verdict() == "fail" ? kExitFailure : kExitNoData;
}

absl::Status Flush(const Admin& admin, const Options& options) {
  KVTIER_ASSIGN_OR_RETURN(const v1::FlushReply flushed,
                          admin.Flush(std::chrono::seconds(options.flush_seconds)));
  KVTIER_ASSIGN_OR_RETURN(const v1::StatusReply status, admin.Status());
  if (options.json) {
    fmt::print("{}\n", ToJson(flushed));
  } else if (status.has_ssd()) {
    fmt::print("Flushed: {} segments ({}) are safe on the SSD.\n", flushed.ssd_segments(),
               Size(flushed.ssd_bytes()));
  } else {
    fmt::print("Nothing to flush: the daemon has no SSD tier.\n");
  }
  return absl::OkStatus();
}

absl::Status ShowDecisions(const Admin& admin, const Options& options) {
  KVTIER_ASSIGN_OR_RETURN(const v1::DecisionsReply reply, admin.Decisions(options.decisions));
  fmt::print("{}", options.json ? ToJson(reply) + "\n" : DecisionsText(reply));
  return absl::OkStatus();
}

absl::Status Reload(const Admin& admin, const Options& options) {
  KVTIER_ASSIGN_OR_RETURN(const v1::ReloadStatus reload, admin.Reload());
  if (options.json) fmt::print("{}\n", ToJson(reload));
  for (const std::string& warning : reload.warnings()) fmt::print(stderr, "Warning: {}\n", warning);
  if (!reload.failure().empty())
    return Error(Code::kFailedPrecondition, "the old settings stay: {}", reload.failure());
  if (options.json) return absl::OkStatus();
  if (!reload.applied().empty()) {
    fmt::print("Applied {}.\n", fmt::join(reload.applied(), ", "));
  } else if (reload.need_restart().empty()) {
    fmt::print("No setting has changed.\n");
  }
  fmt::print("{}", ReloadTroubles(reload));
  return absl::OkStatus();
}

// The checks use the daemon's own code, so the kvtierd beside this program makes them. Returns only
// if that cannot be run.
absl::Status BecomeDoctor(const Options& options) {
  std::error_code error;
  const std::string daemon =
      std::filesystem::read_symlink("/proc/self/exe", error).replace_filename("kvtierd");
  std::vector<const char*> words = {daemon.c_str(),
                                    options.json ? "--doctor=json" : "--doctor=text"};
  if (!options.config.empty()) words.insert(words.end(), {"--config", options.config.c_str()});
  if (!options.runtime_dir.empty())
    words.insert(words.end(), {"--runtime-dir", options.runtime_dir.c_str()});
  words.push_back(nullptr);
  execv(daemon.c_str(), const_cast<char* const*>(words.data()));
  return SystemError(errno, "cannot run {}", daemon);
}

// CLI11 would take the word after "--tenant=" as the name, but that form names the default tenant.
std::vector<const char*> WithEmptyTenantApart(int argc, char** argv) {
  std::vector<const char*> words;
  for (const char* word : std::span(argv, argc)) {
    if (word == std::string_view("--tenant=")) {
      words.insert(words.end(), {"--tenant", ""});
    } else {
      words.push_back(word);
    }
  }
  return words;
}

int Main(int argc, char** argv) {
  Options options;
  Command program("kvtier", "Inspects and controls a running kvtierd.");
  Command status = program.Subcommand("status", "Show the tiers, hit rates and time by phase");
  status.Flag("--watch", options.watch, "Show it again every second");
  ListingCommands listing(program);
  Command check = program.Subcommand(
      "check", "Judge recent latencies and hits: exit 0 for pass, 1 for fail, 3 for no data");
  Command flush = program.Subcommand("flush", "Wait until what is bound for the SSD is durable");
  flush.Option("--timeout-seconds", options.flush_seconds, 1, 86400, "Give up after this long");
  Command decisions =
      program.Subcommand("decisions", "Show what the policy has decided lately, and why");
  decisions.Option("--last", options.decisions, 1, 1024, "How many to show");
  Command record = program.Subcommand(
      "record", "Save the requests from now on as a trace, with keys renumbered");
  record.Option("FILE", options.record.path, "A new file, or - for standard output");
  record.Option("--model", options.record.model, "Record this model alone");
  record.Option("--seconds", options.record.seconds, 1, UINT32_MAX, "Stop after this long");
  record.Option("--requests", options.record.requests, 1, UINT64_MAX, "Stop after this many");
  Command reload = program.Subcommand("reload", "Make the daemon read its settings again");
  Command doctor =
      program.Subcommand("doctor", "Check this machine for what would stop or slow a daemon");
  doctor.Option("--config", options.config, "The daemon's TOML file of settings");
  UpkeepCommands upkeep(program);
  std::vector<Command*> commands = upkeep.commands();
  commands.insert(commands.end(), {&program, &status, &listing.ls, &listing.top, &check, &flush,
                                   &decisions, &record, &reload, &doctor});
  for (Command* command : commands) {
    command->Option(
        "--runtime-dir", options.runtime_dir,
        "The daemon's runtime directory (default: your own daemon's, else the service's)");
    command->Flag("--json", options.json, "Print JSON");
  }
  const std::vector<const char*> words = WithEmptyTenantApart(argc, argv);
  if (const std::optional<int> code = program.Parse(static_cast<int>(words.size()), words.data()))
    return *code;
  // An unset shell variable must not send "kvtier clear" to whichever daemon there is.
  if (options.runtime_dir.empty() &&
      std::ranges::any_of(commands, [](Command* known) { return known->given("--runtime-dir"); }))
    return program.UsageError(Invalid("--runtime-dir is empty; name a directory or leave it out"));
  if (doctor.chosen()) return program.Finish(BecomeDoctor(options));
  if (options.watch) return program.Finish(WatchStatus(options));
  if (listing.ls.chosen() || listing.top.chosen())
    return listing.Run(options.runtime_dir, options.json);
  if (record.chosen()) BlockStopSignals();

  const absl::StatusOr<Admin> admin = Admin::Connect(options.runtime_dir);
  if (!admin.ok()) return program.Finish(admin.status());
  if (check.chosen()) {
    const absl::StatusOr<ExitCode> code = Check(*admin, options);
    return code.ok() ? *code : program.Finish(code.status());
  }
  if (decisions.chosen()) return program.Finish(ShowDecisions(*admin, options));
  if (record.chosen()) return program.Finish(Record(*admin, options.record));
  if (status.chosen()) return program.Finish(ShowStatus(*admin, options));
  if (flush.chosen()) return program.Finish(Flush(*admin, options));
  if (reload.chosen()) return program.Finish(Reload(*admin, options));
  return upkeep.Run(*admin, options.json);
}

}  // namespace
}  // namespace kvtier

int main(int argc, char** argv) { return kvtier::Main(argc, argv); }
