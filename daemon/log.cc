#include "daemon/log.h"

#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

namespace kvtier::daemon {
namespace {

// The journal would take the rest of a much longer line for a new one, with a priority of its own.
constexpr size_t kLongestLine = 4096;

spdlog::level::level_enum ToSpdlog(Level level) {
  return static_cast<spdlog::level::level_enum>(spdlog::level::debug + static_cast<int>(level));
}

}  // namespace

bool LogIsJournal() {
  // The variable is inherited by programs whose standard error goes elsewhere.
  static const bool kIsJournal = [] {
    const char* stream = std::getenv("JOURNAL_STREAM");
    struct stat info {};
    return stream != nullptr && fstat(STDERR_FILENO, &info) == 0 &&
           stream == fmt::format("{}:{}", info.st_dev, info.st_ino);
  }();
  return kIsJournal;
}

void StartLog(Level least) {
  spdlog::set_default_logger(spdlog::stderr_color_mt("kvtierd"));
  spdlog::set_pattern(LogIsJournal() ? "%v" : "%Y-%m-%d %H:%M:%S.%e %^%l%$ %v");
  SetLogLevel(least);
}

void SetLogLevel(Level least) { spdlog::default_logger_raw()->set_level(ToSpdlog(least)); }

std::string OneLine(std::string_view text) {
  std::string line;
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    const bool continues_character = (code & 0xC0) == 0x80;
    if (line.size() >= kLongestLine + (continues_character ? 3 : 0)) return line + "...";
    line += code < ' ' || code == 0x7F ? fmt::format("\\x{:02x}", code) : std::string(1, letter);
  }
  return line;
}

void WriteLog(Level level, std::string_view message) {
  static constexpr std::array kPriorities = {SD_DEBUG, SD_INFO, SD_WARNING, SD_ERR};
  const std::string line =
      (LogIsJournal() ? kPriorities[static_cast<size_t>(level)] : "") + OneLine(message);
  spdlog::default_logger_raw()->log(ToSpdlog(level), spdlog::string_view_t(line));
}

}  // namespace kvtier::daemon
