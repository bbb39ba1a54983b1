#include "bench/harness/process.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <thread>

#include "base/errors.h"

namespace kvtier::bench {
namespace {

std::atomic<bool> interrupted = false;

std::string ContentOf(const UniqueFd& file) {
  std::string content(FileSize(file.get()).value_or(Bytes(0)).count(), '\0');
  content.resize(std::max<ssize_t>(pread(file.get(), content.data(), content.size(), 0), 0));
  return content;
}

}  // namespace

absl::StatusOr<Process> Process::Start(const std::vector<std::string>& arguments, int input) {
  if (access(arguments.front().c_str(), X_OK) != 0)
    return SystemError(errno, "cannot run {}", arguments.front());
  Process process;
  KVTIER_ASSIGN_OR_RETURN(process.out_, CreateMemfd("out", Bytes(0)));
  KVTIER_ASSIGN_OR_RETURN(process.err_, CreateMemfd("err", Bytes(0)));
  std::vector<char*> argv(arguments.size() + 1);
  std::transform(arguments.begin(), arguments.end(), argv.begin(),
                 [](const std::string& text) { return const_cast<char*>(text.c_str()); });
  std::vector<char*> environment;
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!std::string_view(*variable).starts_with("KVTIER_")) environment.push_back(*variable);
  }
  environment.push_back(nullptr);
  // Not fork(): the handlers that libraries register for it assume that the child goes on running.
  process.pid_ = _Fork();
  if (process.pid_ < 0) return SystemError(errno, "cannot start {}", arguments.front());
  if (process.pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (input >= 0) dup2(input, STDIN_FILENO);
    dup2(process.out_.get(), STDOUT_FILENO);
    dup2(process.err_.get(), STDERR_FILENO);
    execve(argv.front(), argv.data(), environment.data());
    _exit(127);
  }
  return process;
}

Process::Process(Process&& other) noexcept { *this = std::move(other); }

Process& Process::operator=(Process&& other) noexcept {
  std::swap(pid_, other.pid_);
  std::swap(exit_code_, other.exit_code_);
  std::swap(out_, other.out_);
  std::swap(err_, other.err_);
  return *this;
}

Process::~Process() {
  if (pid_ > 0) Kill();
}

void Process::Kill() {
  Signal(SIGKILL);
  while (!Reap(0)) KVTIER_INVARIANT(errno == EINTR);
}

void Process::Signal(int signal) const {
  if (!exit_code_) kill(pid_, signal);
}

std::optional<int> Process::Reap(int flags) {
  if (int status = 0; !exit_code_ && waitpid(pid_, &status, flags) == pid_) {
    exit_code_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return exit_code_;
}

int Process::Wait(Duration limit) {
  const Time deadline = Clock::now() + limit;
  while (!Poll() && Clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  if (!exit_code_) {
    Kill();
    exit_code_ = kStuck;
  }
  return *exit_code_;
}

std::optional<int> Process::Poll() { return Reap(WNOHANG); }

std::string Process::out() const { return ContentOf(out_); }
std::string Process::err() const { return ContentOf(err_); }

std::string Process::LastErrorLine() const {
  std::string text = err();
  text.erase(text.find_last_not_of('\n') + 1);
  return text.substr(text.rfind('\n') + 1);
}

Duration Process::CpuTime() const {
  clockid_t clock{};
  timespec time{};
  if (clock_getcpuclockid(pid_, &clock) == 0) clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

std::string ProcField(const std::string& path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const size_t value = line.find_first_not_of(" \t:", key.size());
    if (line.starts_with(key) && value != std::string::npos) return line.substr(value);
  }
  return "";
}

Bytes InstalledMemory() { return Bytes(sysconf(_SC_PAGESIZE)) * sysconf(_SC_PHYS_PAGES); }

std::string ProgramPath(std::string_view name) {
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
}

void DeferInterrupts() {
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int) { interrupted = true; });
}

absl::Status CheckInterrupt() {
  return interrupted ? absl::CancelledError("interrupted") : absl::OkStatus();
}

}  // namespace kvtier::bench
