#include "daemon/cache/tree.h"

#include <algorithm>

#include "base/errors.h"
#include "base/limits.h"

namespace kvtier::daemon {

static_assert(kMaxGroups * kMaxShards <= UINT16_MAX && kMaxSegmentBytes.count() <= UINT32_MAX);
static_assert(kMaxGpuPools <= 8 * sizeof(GpuSet));

namespace {

// What a walk reads next, and what the hit rules read after it. Always inlined, because GCC drops
// a call that only prefetches.
[[gnu::always_inline]] inline void PrefetchAround(const Node& node) {
  if (const Node* parent = node.parent) {
    __builtin_prefetch(parent);
    __builtin_prefetch(parent + 1);
    __builtin_prefetch(reinterpret_cast<const char*>(parent + 1) + node.key_size - 1);
  }
  for (const Segment* segment : node.slots) {
    if (segment != nullptr) segment->PrefetchState();
  }
}

}  // namespace

Namespace::Namespace(NamespaceRecord description, CoreContext& context)
    : record(std::move(description)),
      context_(context),
      tenant_(&context.tenants.Named(record.tenant.value_or(""))) {
  for (size_t group = 0; group < shape().groups.size(); ++group) {
    first_slot_.push_back(group_of_slot_.size());
    const size_t copies =
        shape().groups[group].replicated ? shape().pipeline_parallel : shape().shards();
    group_of_slot_.insert(group_of_slot_.end(), copies, group);
  }
  first_slot_.push_back(group_of_slot_.size());
  SpaceFacts facts{record.model, shape().tokens_per_segment, slot_count(),          1,
                   false,        record.digest[0],           shape().groups.size(), tenant_->id};
  for (const Group& group : shape().groups) {
    facts.window = std::max(facts.window, group.window_segments);
    facts.has_full_attention = facts.has_full_attention || group.rule == HitRule::kEverySegment;
  }
  while (facts.has_full_attention && RuleOf(first_needed_slot_) != HitRule::kEverySegment)
    ++first_needed_slot_;
  id_ = context_.costs.OpenSpace(std::move(facts));
  tenant_->spaces.push_back(this);
  ChooseSeries();
}

Bytes Namespace::MeanPositionSize() const {
  // Without full attention, most positions of a prompt have no segment.
  const uint64_t positions =
      RuleOf(first_needed_slot_) == HitRule::kEverySegment ? stored_positions : nodes_.size();
  return positions == 0 ? Bytes() : stored_bytes / positions;
}

Namespace::~Namespace() {
  context_.costs.CloseSpace(id_);
  std::erase(tenant_->spaces, this);
  context_.tenants.ForgetIfUnused(*tenant_);
}

void Namespace::SetTenant(const std::string& name) {
  record.tenant = name;
  std::erase(tenant_->spaces, this);
  tenant_ = &context_.tenants.Named(name);
  tenant_->spaces.push_back(this);
  context_.costs.SetTenant(id_, tenant_->id);
  ChooseSeries();
}

void Namespace::ChooseSeries() {
  Series* before = std::exchange(series_, &context_.series.For(*tenant_, record.model));
  for (const Tier tier : kTiers) {
    if (before != nullptr) before->used[tier] -= totals_.used[tier];
    series_->used[tier] += totals_.used[tier];
  }
}

Note Namespace::NoteOf(const Node& node) const {
  const auto found = notes_.find(&node);
  return found == notes_.end() ? nullptr : found->second;
}

size_t Namespace::SlotOf(size_t group, uint32_t shard) const {
  return first_slot_[group] +
         (shape().groups[group].replicated ? shard / shape().tensor_parallel : shard);
}

Node* Namespace::Find(std::string_view key) const {
  const auto found = nodes_.find(key);
  return found == nodes_.end() ? nullptr : found->get();
}

std::vector<Segment*> Namespace::Segments() const {
  std::vector<Segment*> segments;
  for (const OwnedNode& node : nodes_) {
    for (Segment* segment : node->slots) {
      if (segment != nullptr) segments.push_back(segment);
    }
  }
  return segments;
}

// Goes from child to parent, because checking a parent's key is cheaper than hashing it. Each such
// step is a cache miss in a large tree, so several stretches of the chain are walked in turns, and
// the misses overlap.
std::vector<Node*> Namespace::Find(KeySpan keys) const {
  constexpr size_t kStretches = 16;
  constexpr size_t kShortestStretch = 8;
  std::vector<Node*> nodes(keys.size());
  const size_t stretch = std::max(kShortestStretch, (nodes.size() + kStretches - 1) / kStretches);
  for (size_t end = stretch; end < nodes.size() + stretch; end += stretch)
    nodes_.prefetch(keys[std::min(end, nodes.size()) - 1]);
  for (size_t offset = stretch; offset-- > 0;) {
    for (size_t i = offset; i < nodes.size(); i += stretch) {
      const Node* child = i + 1 < nodes.size() ? nodes[i + 1] : nullptr;
      Node* expected = child == nullptr ? nullptr : child->parent;
      nodes[i] = expected != nullptr && expected->key() == keys[i] ? expected : Find(keys[i]);
      if (nodes[i] != nullptr) PrefetchAround(*nodes[i]);
    }
  }
  return nodes;
}

Node& Namespace::Insert(std::string_view key) {
  OwnedNode node(new (::operator new(sizeof(Node) + key.size())) Node{.space = this});
  node->key_size = key.copy(reinterpret_cast<char*>(node.get() + 1), key.size());
  return **nodes_.insert(std::move(node)).first;
}

void Namespace::Destroy::operator()(Node* node) const {
  node->~Node();
  ::operator delete(node);
}

void Namespace::Erase(Node& node) {
  notes_.erase(&node);
  nodes_.erase(nodes_.find(node.key()));
}

SegmentIdentity IdentityOf(const Segment& segment) {
  const NamespaceRecord& space = segment.node().space->record;
  return {space.digest, space.generation, std::string(segment.node().key()),
          static_cast<uint32_t>(segment.slot()), segment.size()};
}

const Node& RootOf(const Node& node) {
  const Node* root = &node;
  while (root->parent != nullptr) root = root->parent;
  return *root;
}

absl::Status CheckLinks(KeySpan keys, const std::vector<Node*>& nodes) {
  // A new link starts at a key without a parent. A cycle needs such a key to come twice, or to be
  // the root above the chain's first key.
  absl::flat_hash_set<std::string_view> parentless;
  bool has_first = false;
  for (size_t i = 1; i < nodes.size(); ++i) {
    if (nodes[i] != nullptr && nodes[i]->parent != nullptr) {
      if (nodes[i]->parent == nodes[i - 1]) continue;
      return Invalid(
          "chain.keys: the key at position {} is already stored under a conflicting parent; a key "
          "must stand for its whole prefix",
          i);
    }
    // The way to the root can be long, and a new key cannot be that root.
    if (!has_first && (nodes[0] == nullptr || nodes[i] != nullptr)) {
      has_first = true;
      parentless.insert(nodes[0] == nullptr ? keys[0] : RootOf(*nodes[0]).key());
    }
    if (!parentless.insert(keys[i]).second) {
      return Invalid(
          "chain.keys: the key at position {} would be its own ancestor, which is a cycle", i);
    }
  }
  return absl::OkStatus();
}

}  // namespace kvtier::daemon
