#include "daemon/log.h"

#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

namespace kvtier::daemon {
namespace {

spdlog::level::level_enum ToSpdlog(Level level) {
  return static_cast<spdlog::level::level_enum>(spdlog::level::debug + static_cast<int>(level));
}

}  // namespace

void StartLog(Level least) {
  spdlog::set_default_logger(spdlog::stderr_color_mt("kvtierd"));
  spdlog::set_pattern("%Y-%m-%d %H:%M:%S.%e %^%l%$ %v");
  spdlog::set_level(ToSpdlog(least));
}

void WriteLog(Level level, std::string_view message) {
  spdlog::default_logger_raw()->log(ToSpdlog(level), spdlog::string_view_t(message));
}

}  // namespace kvtier::daemon
