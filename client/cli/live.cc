#include "client/cli/live.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <thread>

#include "absl/strings/str_replace.h"
#include "base/errors.h"

namespace kvtier {
namespace {

bool CanRedraw() {
  const char* term = std::getenv("TERM");
  return isatty(STDOUT_FILENO) != 0 && (term == nullptr || term != std::string_view("dumb"));
}

// The last column and line stay empty, because writing there makes some terminals scroll.
Screen TerminalScreen() {
  winsize size{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_col < 2 || size.ws_row < 2)
    return {.columns = 79, .lines = 23};
  return {.columns = size.ws_col - 1U, .lines = size.ws_row - 1U};
}

// Erasing behind the new text, and not the whole screen first, avoids flicker.
std::string OverTheLastFrame(const std::string& frame) {
  return "\033[H" + absl::StrReplaceAll(frame, {{"\n", "\033[K\n"}}) + "\033[J";
}

}  // namespace

absl::Status ShowLive(
    const LiveOptions& options,
    const std::function<absl::StatusOr<std::string>(const Admin&, Screen)>& draw) {
  const bool redraw = CanRedraw() && !options.json;
  for (uint64_t count = 1;; ++count) {
    const absl::StatusOr<Admin> admin = Admin::Connect(options.runtime_dir);
    const absl::StatusOr<std::string> frame =
        admin.ok() ? draw(*admin, redraw ? TerminalScreen() : Screen()) : admin.status();
    std::string text = frame.value_or("");
    if (redraw) {
      text = OverTheLastFrame(text);
    } else if (frame.ok() && !options.json) {
      text += "\n";
    }
    if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0)
      return SystemError(errno, "cannot write the output");
    if (count == options.frames) return frame.status();
    if (!frame.ok()) fmt::print(stderr, "kvtier: {}\n", Message(frame.status()));
    std::this_thread::sleep_for(std::chrono::seconds(options.interval_seconds));
  }
}

}  // namespace kvtier
