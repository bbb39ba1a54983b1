#include "base/command_line.h"

#include <CLI/CLI.hpp>

#include "base/errors.h"
#include "base/size_text.h"

namespace kvtier {
namespace {

const CLI::App& ProgramOf(const CLI::App& app) {
  return app.get_parent() == nullptr ? app : *app.get_parent();
}

Bytes SizeFor(const std::string& option, const std::string& text) {
  const absl::StatusOr<Bytes> size = ParseSize(text);
  if (!size.ok()) throw CLI::ValidationError(option, std::string(Message(size.status())));
  return *size;
}

}  // namespace

Command::Command(const std::string& name, const std::string& help)
    : app_(std::make_shared<CLI::App>(help, name)) {
  app_->set_version_flag("--version", name + " " KVTIER_VERSION);
}

Command Command::Subcommand(const std::string& name, const std::string& help) {
  app_->require_subcommand(0, 1);
  return Command(std::shared_ptr<CLI::App>(app_, app_->add_subcommand(name, help)));
}

void Command::Flag(const std::string& name, bool& target, const std::string& help) {
  app_->add_flag(name, target, help);
}

void Command::Option(const std::string& name, std::string& target, const std::string& help,
                     Need need) {
  app_->add_option(name, target, help)->required(need == kRequired)->default_str(target);
}

void Command::Option(const std::string& name, Bytes& target, const std::string& help, Need need) {
  const auto store = [&target, name](const std::string& text) { target = SizeFor(name, text); };
  app_->add_option_function<std::string>(name, store, help)
      ->type_name("SIZE")
      ->required(need == kRequired)
      ->default_str(need == kRequired || target == Bytes(0) ? "" : FormatSize(target));
}

void Command::Option(const std::string& name, uint64_t& target, uint64_t least, uint64_t most,
                     const std::string& help, Need need) {
  const auto store = [&target, name, least, most](const std::string& text) {
    const absl::StatusOr<uint64_t> count = ParseCount(text, least, most);
    if (!count.ok()) throw CLI::ValidationError(name, std::string(Message(count.status())));
    target = *count;
  };
  app_->add_option_function<std::string>(name, store, help)
      ->type_name("N")
      ->required(need == kRequired)
      ->default_str(target == 0 ? "" : std::to_string(target));
}

void Command::Choice(const std::string& name, std::string& target,
                     const std::vector<std::string>& choices, const std::string& help) {
  app_->add_option(name, target, help)->check(CLI::IsMember(choices))->default_str(target);
}

void Command::List(const std::string& name, std::vector<Bytes>& target, const std::string& help) {
  const auto store = [&target, name](const std::vector<std::string>& texts) {
    target.clear();
    for (const std::string& text : texts) target.push_back(SizeFor(name, text));
  };
  app_->add_option_function<std::vector<std::string>>(name, store, help)
      ->type_name("SIZE,...")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->default_str(FormatSize(target.front()));
}

void Command::List(const std::string& name, std::vector<std::string>& target,
                   const std::vector<std::string>& choices, const std::string& help) {
  app_->add_option(name, target, help)
      ->check(CLI::IsMember(choices))
      ->delimiter(',')
      ->allow_extra_args(false);
}

void Command::Repeated(const std::string& name, const std::string& value_name,
                       std::vector<std::string>& target, const std::string& help) {
  app_->add_option(name, target, help)
      ->type_name(value_name)
      ->expected(value_name == "on|off" ? 0 : 1, 1)
      ->allow_extra_args(false)
      ->take_all();
}

std::optional<int> Command::Parse(int argc, const char* const* argv) {
  try {
    app_->parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app_->exit(error) == 0 ? kExitSuccess : kExitUsage;
  }
  if (app_->get_require_subcommand_max() == 0 || !app_->get_subcommands().empty())
    return std::nullopt;
  fmt::print(stderr, "{}", app_->help());
  return kExitUsage;
}

bool Command::chosen() const { return app_->parsed(); }

bool Command::given(const std::string& option) const { return app_->count(option) > 0; }

int Command::Finish(const absl::Status& status) const {
  if (status.ok()) return kExitSuccess;
  fmt::print(stderr, "{}: {}\n", ProgramOf(*app_).get_name(), Message(status));
  return kExitFailure;
}

int Command::UsageError(const absl::Status& status) const {
  Finish(status);
  return kExitUsage;
}

}  // namespace kvtier
