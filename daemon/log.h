// The daemon's log, on standard error. Never log keys or their digests, which identify prompts, and
// pass workers' text through Quoted. It wraps spdlog, whose header is slow to compile.
#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <utility>

namespace kvtier::daemon {

enum class Level { kDebug, kInfo, kWarning, kError };

void StartLog(Level least);
void SetLogLevel(Level least);
// Whether standard error is systemd's journal. Lines then carry a priority, and no time.
bool LogIsJournal();

// `text` with its control characters escaped, and cut to a few KiB.
std::string OneLine(std::string_view text);

// Writes one line, whatever the message holds.
void WriteLog(Level level, std::string_view message);

template <typename... Args>
void Log(Level level, fmt::format_string<Args...> format, Args&&... args) {
  WriteLog(level, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace kvtier::daemon
