#include "base/command_line.h"

#include <CLI/CLI.hpp>

#include "base/errors.h"
#include "base/size_text.h"
#include "base/text.h"

namespace kvtier {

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
  const auto store = [&target, name](const std::string& text) {
    const absl::StatusOr<Bytes> size = ParseSize(text);
    if (!size.ok()) throw CLI::ValidationError(name, std::string(Message(size.status())));
    target = *size;
  };
  app_->add_option_function<std::string>(name, store, help)
      ->type_name("SIZE")
      ->required(need == kRequired)
      ->default_str(need == kRequired ? "" : FormatSize(target));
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

int Command::Finish(const absl::Status& status) const {
  if (status.ok()) return kExitSuccess;
  fmt::print(stderr, "{}: {}\n", app_->get_name(), Message(status));
  return kExitFailure;
}

}  // namespace kvtier
