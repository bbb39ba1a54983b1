#include "base/text.h"

#include "base/size_text.h"
#include "tests/support/checks.h"

namespace kvtier {
namespace {

TEST_CASE("sizes are read as people type them") {
  for (const char* text : {"8GiB", "8 GiB", "8g", "8G", "8Gi", " 8gib ", "8192MiB", "0.0078125TiB"})
    CHECK(Must(ParseSize(text)) == GiB(8));
  CHECK(Must(ParseSize("8 GB")) == Bytes(8'000'000'000));
  CHECK(Must(ParseSize("4096B")) == KiB(4));
  CHECK(Must(ParseSize("0")) == Bytes(0));
}

TEST_CASE("an unclear size is refused with its cause") {
  CHECK_THAT(ParseSize("1024").status(), IsError(Code::kInvalidArgument, "\"1024\"", "no unit"));
  for (const char* text : {"8 gigs", "1,5GiB", "1e3MiB"})
    CHECK_THAT(ParseSize(text).status(), IsError(Code::kInvalidArgument, "unknown unit"));
  for (const char* text : {"", "GiB", "-1GiB", "nanGiB", "infGiB"})
    CHECK_THAT(ParseSize(text).status(), IsError(Code::kInvalidArgument, "not a size"));
  CHECK_THAT(ParseSize("99999999999TiB").status(), IsError(Code::kInvalidArgument, "too large"));
}

TEST_CASE("sizes are shown in the largest unit that fits") {
  CHECK(FormatSize(Bytes(1023)) == "1023 B");
  CHECK(FormatSize(MiB(1536)) == "1.5 GiB");
  CHECK(FormatSize(Bytes(UINT64_MAX)) == "16 EiB");
}

TEST_CASE("quoted text stays on one line and sends nothing to the terminal") {
  CHECK(Quoted("a\n\"b\"\x1b[0m{}") == R"("a\n\"b\"\x1b[0m{}")");
}

}  // namespace
}  // namespace kvtier
