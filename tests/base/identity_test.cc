// Keys and namespace ids. The fixed values were computed separately from docs/protocol.md.
#include <set>

#include "absl/strings/escaping.h"
#include "base/sha256.h"
#include "kvtier/keys.h"
#include "tests/support/checks.h"

namespace kvtier {
namespace {

std::string Hex(std::string_view bytes) {
  return absl::BytesToHexString({bytes.data(), bytes.size()});
}

TEST_CASE("the key chain has fixed values and leaves out a partial segment") {
  const std::vector<uint32_t> tokens = {1, 2, 3, 70000, 5};
  const KeyChain chain = HashTokens(tokens, Tokens(2), {"lora", "pepper", {{Tokens(2), "image"}}});
  REQUIRE(chain.size() == 2);
  CHECK(Hex(KeySpan(chain)[0]) ==
        "d8ed4e5a5d09dab20474e9cc2900d97271e3e50a67c9c6c8c6f480b3ffd46b9d");
  CHECK(Hex(KeySpan(chain)[1]) ==
        "e2e54d0c2f5731d555f174f613e403890e5a433731438368fd490cef4b93ab29");
}

TEST_CASE("moving or changing anything in a key's context changes the key") {
  const std::vector<KeyContext> contexts = {{},
                                            {.adapter = "ab"},
                                            {.salt = "ab"},
                                            {"a", "b"},
                                            {.media = {{Tokens(0), "ab"}}},
                                            {.media = {{Tokens(1), "ab"}}},
                                            {.media = {{Tokens(0), "ac"}}},
                                            {.media = {{Tokens(0), "a"}, {Tokens(0), "b"}}}};
  std::set<std::string> keys;
  for (const KeyContext& context : contexts)
    keys.insert(HashTokens(std::vector<uint32_t>{7, 7}, Tokens(2), context).packed);
  CHECK(keys.size() == contexts.size());
}

TEST_CASE("the namespace id has a fixed value") {
  const NamespaceSpec spec{
      .model = "llama",
      .engine = "vllm",
      .layer_count = 32,
      .extras = {{"a", "b"}},
      .shape = {Tokens(256), {{.replicated = true}, {HitRule::kTrailingWindow, 4}}, 2, 1}};
  CHECK(Hex(AsText(DigestOf(spec))) ==
        "418baa3c9d34d11663b97fd8136951cbbebe4cfb73a7b3790109c7a1a9cc0783");
}

TEST_CASE("each field of a namespace changes its id") {
  using Spec = NamespaceSpec;
  std::vector<Spec> specs(1);
  for (const auto field : {&Spec::model, &Spec::engine, &Spec::engine_format, &Spec::weights,
                           &Spec::quantization, &Spec::key_dtype, &Spec::value_dtype, &Spec::rope,
                           &Spec::layout, &Spec::hash_scheme, &Spec::tenant}) {
    specs.emplace_back().*field = "x";
  }
  specs.insert(specs.end(), {{.first_layer = 1},
                             {.layer_count = 1},
                             {.extras = {{"x", ""}}},
                             {.extras = {{"", "x"}}},
                             {.shape = {Tokens(1)}},
                             {.shape = {.tensor_parallel = 2}},
                             {.shape = {.pipeline_parallel = 2}},
                             {.shape = {.groups = {{HitRule::kSnapshot}}}},
                             {.shape = {.groups = {{.window_segments = 1}}}},
                             {.shape = {.groups = {{.replicated = true}}}},
                             {.shape = {.groups = {{}, {}}}}});
  std::set<Digest> ids;
  for (const Spec& spec : specs) ids.insert(DigestOf(spec));
  CHECK(ids.size() == specs.size());
}

TEST_CASE("a namespace that makes no sense is refused by field") {
  const auto check = [](const Shape& shape) {
    return Validate(NamespaceSpec{.model = "m", .shape = shape});
  };
  CHECK_THAT(Validate(NamespaceSpec{}), IsError(Code::kInvalidArgument, "model"));
  CHECK_THAT(check({}), IsError(Code::kInvalidArgument, "tokens_per_segment"));
  CHECK_THAT(check({Tokens(1), {{HitRule::kTrailingWindow}}}),
             IsError(Code::kInvalidArgument, "groups[0]", "window_segments"));
  CHECK_THAT(check({Tokens(1), {{}}, 65536, 65536}),
             IsError(Code::kInvalidArgument, "tensor_parallel"));
}

}  // namespace
}  // namespace kvtier
