// A trace is refused with a message, or it survives being written and read again.
#include <sstream>

#include "bench/harness/trace.h"
#include "tests/fuzz/input.h"

namespace kvtier::bench {
namespace {

void Check(FuzzInput input) {
  const TraceOptions options{.block = Tokens(1 + input.Byte() % 4)};
  // Some inputs fill in a line's values, to get past the JSON parser sooner.
  std::string text;
  while (input.Byte() % 2 == 1) {
    const std::array values = {input.Text(input.Byte() % 8), input.Text(input.Byte() % 8),
                               input.Text(input.Byte() % 8)};
    text += fmt::format(R"({{"timestamp": {}, "input_length": {}, "hash_ids": [{}]}})"
                        "\n",
                        values[0], values[1], values[2]);
  }
  std::istringstream in(text + std::string(input.Text(SIZE_MAX)));
  const absl::StatusOr<Trace> trace = ReadTrace(in, options);
  if (!trace.ok()) return KVTIER_INVARIANT(absl::IsInvalidArgument(trace.status()));
  KVTIER_INVARIANT(std::ranges::is_sorted(*trace, {}, &TraceRequest::time));
  std::stringstream again;
  WriteTrace(*trace, again);
  KVTIER_INVARIANT(std::ranges::equal(*trace, ReadTrace(again, options).value(), {},
                                      &TraceRequest::ids, &TraceRequest::ids));
}

}  // namespace
}  // namespace kvtier::bench

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  kvtier::bench::Check({data, size});
  return 0;
}
