#include "daemon/rpc/listener.h"

#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/descriptor_socket.h"
#include "base/errors.h"

namespace kvtier::daemon {

Listener::Listener(std::string path, int type, mode_t mode)
    : path_(std::move(path)), type_(type), mode_(mode), ready_(epoll_create1(EPOLL_CLOEXEC)) {}

Listener::~Listener() {
  if (Check().ok()) unlink(path_.c_str());
}

absl::Status Listener::Bind() {
  rmdir(path_.c_str());  // Docker leaves a directory where it was told to mount a missing socket.
  KVTIER_ASSIGN_OR_RETURN(UniqueFd socket, Listen(path_, type_));
  epoll_event event{.events = EPOLLIN};
  if (chmod(path_.c_str(), mode_) != 0 ||
      epoll_ctl(ready_.get(), EPOLL_CTL_ADD, socket.get(), &event) != 0)
    return SystemError(errno, "cannot listen on {}", path_);
  const Lock lock(mutex_);
  KVTIER_ASSIGN_OR_RETURN(file_, FileState::Of(path_));
  epoll_ctl(ready_.get(), EPOLL_CTL_DEL, socket_.get(), nullptr);
  socket_ = std::move(socket);
  return absl::OkStatus();
}

absl::Status Listener::Check() const {
  const Lock lock(mutex_);
  return file_.CheckStillAt(path_);
}

UniqueFd Listener::Accept() {
  const Lock lock(mutex_);
  return UniqueFd(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
}

}  // namespace kvtier::daemon
