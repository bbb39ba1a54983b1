#include "bench/simulate/prefix_runs.h"

#include <optional>

#include "absl/container/flat_hash_map.h"

namespace kvtier::bench {

PrefixRuns PrefixRuns::Of(const Trace& trace) {
  struct Block {
    uint32_t children = 0;
    bool ends_prompt = false;
    std::optional<uint32_t> run;  // That ends with it.
  };
  std::vector<Block> tree(1);  // The first is the root.
  absl::flat_hash_map<std::tuple<uint32_t, uint32_t, uint64_t>, uint32_t> child_of;
  std::vector<std::vector<uint32_t>> prompts;
  for (const TraceRequest& request : trace) {
    std::vector<uint32_t>& prompt = prompts.emplace_back();
    uint32_t at = 0;
    for (const uint64_t id : request.ids) {
      const auto [child, is_new] = child_of.try_emplace({request.model, at, id}, tree.size());
      if (is_new) {
        ++tree[at].children;
        tree.emplace_back();
      }
      prompt.push_back(at = child->second);
    }
    tree[at].ends_prompt = true;
  }

  PrefixRuns runs;
  for (const std::vector<uint32_t>& prompt : prompts) {
    std::vector<uint32_t>& path = runs.paths.emplace_back();
    uint32_t length = 0;
    for (const uint32_t index : prompt) {
      Block& block = tree[index];
      ++length;
      if (block.children == 1 && !block.ends_prompt) continue;
      if (!block.run) {
        block.run = runs.blocks.size();
        runs.blocks.push_back(length);
      }
      path.push_back(*block.run);
      length = 0;
    }
  }
  return runs;
}

}  // namespace kvtier::bench
