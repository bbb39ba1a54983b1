#include "base/huge_pages.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <array>
#include <future>

#include "base/posix.h"
#include "tests/support/checks.h"

namespace kvtier {
namespace {

// For this thread alone. A kernel answers so to advice that it does not know.
bool MakeMadviseFail() {
  std::array<sock_filter, 4> steps = {
      {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
       BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_madvise, 0, 1),
       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{steps.size(), steps.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

TEST_CASE("pages are allocated ahead on a kernel without MADV_POPULATE_WRITE too") {
  const UniqueFd file = Must(CreateMemfd("pages", MiB(5)));
  const Mapping mapping = Must(Mapping::Create(file.get(), MiB(5), Mapping::Access::kReadWrite));
  mapping.data()[0] = std::byte{7};
  CHECK(std::async(std::launch::async, [&] {
          return MakeMadviseFail() && PopulateWithHugePages(mapping.data(), MiB(5));
        }).get());
  struct stat info {};
  REQUIRE(fstat(file.get(), &info) == 0);
  CHECK(Bytes(info.st_blocks) * S_BLKSIZE >= MiB(5));
  CHECK(mapping.data()[0] == std::byte{7});
}

}  // namespace
}  // namespace kvtier
