// Keys and namespace ids. The fixed values were computed separately from
// docs/reference/protocol.md.
#include <fstream>
#include <nlohmann/json.hpp>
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

// The Python client is held to the same file.
nlohmann::json Vectors(const char* kind) {
  std::ifstream file(KVTIER_SOURCE_DIR "/tests/base/identity_vectors.json");
  nlohmann::json vectors = nlohmann::json::parse(file).at(kind);
  REQUIRE_FALSE(vectors.empty());
  return vectors;
}

TEST_CASE("the key chain has fixed values and leaves out a partial segment") {
  for (const nlohmann::json& vector : Vectors("key_chains")) {
    KeyContext context{vector.at("adapter"), vector.at("salt")};
    for (const nlohmann::json& media : vector.at("media"))
      context.media.push_back({Tokens(media.at(0).get<uint64_t>()), media.at(1)});
    const KeyChain chain =
        HashTokens(vector.at("tokens").get<std::vector<uint32_t>>(),
                   Tokens(vector.at("tokens_per_segment").get<uint64_t>()), context);
    std::string expected;
    for (const nlohmann::json& key : vector.at("keys")) expected += key.get<std::string>();
    CHECK(Hex(chain.packed) == expected);
  }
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
  for (const nlohmann::json& vector : Vectors("namespaces")) {
    const auto text = [&](const char* name) { return vector.at("texts").value(name, ""); };
    const auto number = [&](const char* name) {
      return vector.at("numbers").at(name).get<uint32_t>();
    };
    NamespaceSpec spec{.model = text("model"),
                       .engine = text("engine"),
                       .engine_format = text("engine_format"),
                       .weights = text("weights"),
                       .quantization = text("quantization"),
                       .key_dtype = text("key_dtype"),
                       .value_dtype = text("value_dtype"),
                       .rope = text("rope"),
                       .layout = text("layout"),
                       .first_layer = number("first_layer"),
                       .layer_count = number("layer_count"),
                       .hash_scheme = text("hash_scheme"),
                       .tenant = text("tenant"),
                       .extras = vector.at("extras"),
                       .shape = {Tokens(number("tokens_per_segment")),
                                 {},
                                 number("tensor_parallel"),
                                 number("pipeline_parallel")}};
    for (const nlohmann::json& group : vector.at("groups"))
      spec.shape.groups.push_back({group.at(0), group.at(1), group.at(2)});
    CHECK(Hex(AsText(DigestOf(spec))) == vector.at("id").get<std::string>());
  }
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
