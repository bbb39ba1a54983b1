// A program that embeds libllama: it restores what kvtier has of a prompt, computes the rest,
// prints an answer, and publishes the new KV. docs/using/llama-cpp.md says how to build it.
#include <dlfcn.h>
#include <llama-cpp.h>
#include <xxhash.h>

#include <cstring>
#include <fstream>
#include <iostream>

#include "kvtier/client.h"

namespace {

constexpr int kStep = 64;  // Tokens in a segment.
constexpr int kAnswerTokens = 16;
// llama.cpp saves and loads only whole sequences, so a spare one stands in for a range of tokens.
constexpr llama_seq_id kReal = 0, kSpare = 1;

[[noreturn]] void Fail(const char* message) {
  std::cerr << message << '\n';
  std::exit(1);
}

std::string DigestOfFile(const char* path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) Fail("the model or a library cannot be read again");
  std::vector<char> piece(1 << 20);
  XXH64_hash_t digest = 0;
  while (file.read(piece.data(), std::ssize(piece)).gcount() > 0)
    digest = XXH3_64bits_withSeed(piece.data(), file.gcount(), digest);
  return std::to_string(digest);
}

// A version misses patches and compiler flags. Each of these texts lies in one library's file.
std::string DigestOfBuild() {
  std::string digest;
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  for (const char* text : {llama_version(), ggml_version(), ggml_backend_dev_name(cpu)}) {
    Dl_info library{};
    dladdr(text, &library);
    digest += DigestOfFile(library.dli_fname) + ' ';
  }
  return digest;
}

// Everything that changes the KV. If you set rope options, overrides or adapters, add them.
kvtier::NamespaceSpec Describe(const char* model_path, const llama_context_params& params) {
  return {.model = "llama.cpp example",
          .engine = "llama.cpp",
          .engine_format = DigestOfBuild() + llama_print_system_info(),
          .weights = DigestOfFile(model_path),
          .key_dtype = ggml_type_name(params.type_k),
          .value_dtype = ggml_type_name(params.type_v),
          .rope = "n_ctx " + std::to_string(params.n_ctx),  // It selects some models' factors.
          .layout = llama_flash_attn_type_name(params.flash_attn_type),
          .hash_scheme = std::string(kvtier::kTokenHashScheme),
          .shape = {kvtier::Tokens{kStep}}};
}

// Appends the leased segments to the empty real sequence, and returns how many it got.
uint32_t Restore(kvtier::Client& client, const kvtier::Lease& lease, llama_context* context) {
  uint32_t position = 0;
  for (; position < lease.length(); ++position) {
    kvtier::View view = client.OpenView(lease, position, kvtier::Bytes{1});  // One segment.
    if (view.segments().empty()) break;
    std::vector<std::byte> data;
    for (const auto piece : view.segments()[0].pieces)
      data.insert(data.end(), piece.begin(), piece.end());
    const auto* bytes = reinterpret_cast<const uint8_t*>(data.data());
    if (!view.Close() || !llama_state_seq_set_data(context, bytes, data.size(), kSpare)) break;
    llama_memory_seq_cp(llama_get_memory(context), kSpare, kReal, -1, -1);
    llama_memory_seq_rm(llama_get_memory(context), kSpare, -1, -1);
  }
  return position;
}

std::vector<uint8_t> Export(llama_context* context, uint32_t position) {
  const auto first = static_cast<llama_pos>(position * kStep);
  llama_memory_seq_cp(llama_get_memory(context), kReal, kSpare, first, first + kStep);
  std::vector<uint8_t> data(llama_state_seq_get_size(context, kSpare));
  if (!llama_state_seq_get_data(context, data.data(), data.size(), kSpare)) Fail("a save failed");
  llama_memory_seq_rm(llama_get_memory(context), kSpare, -1, -1);
  return data;
}

kvtier::KeyChain KeysOf(std::span<const llama_token> tokens) {
  return kvtier::HashTokens(std::vector<uint32_t>(tokens.begin(), tokens.end()),
                            kvtier::Tokens{kStep});
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3 || !*argv[2]) Fail("usage: llama-cpp-example MODEL.gguf PROMPT");
  llama_backend_init();
  const llama_model_ptr model(llama_model_load_from_file(argv[1], llama_model_default_params()));
  llama_context_params params = llama_context_default_params();
  params.n_ctx = 8192;
  params.n_threads = params.n_threads_batch = 1;
  params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  params.n_seq_max = 2;
  params.kv_unified = true;  // Without it, copying a range between sequences aborts.
  const llama_context_ptr owner(model ? llama_init_from_model(model.get(), params) : nullptr);
  llama_context* context = owner.get();
  if (!context) Fail("llama.cpp cannot load this model");
  // With only full attention, a partial save has nothing but its header of 8 bytes.
  if (llama_state_seq_get_size_ext(context, kReal, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY) > 8 ||
      !llama_get_causal_attn(context) || llama_model_has_encoder(model.get()) ||
      llama_model_meta_val_str(model.get(), "split.count", nullptr, 0) >= 0)
    Fail("this example takes a causal decoder in one file, without window or recurrent layers");

  const llama_vocab* vocab = llama_model_get_vocab(model.get());
  std::vector<llama_token> tokens(params.n_ctx - kAnswerTokens);
  const int count = llama_tokenize(vocab, argv[2], static_cast<int>(std::strlen(argv[2])),
                                   tokens.data(), static_cast<int>(tokens.size()), true, true);
  if (count < 1) Fail("the prompt does not fit in the context");
  tokens.resize(count);

  // The last token is left out, because only computing it gives its logits.
  kvtier::Client client;
  const kvtier::Namespace space = client.Open(Describe(argv[1], params)).value();
  const uint32_t restored =
      Restore(client, client.Acquire(space, KeysOf(std::span(tokens).first(count - 1))), context);

  // A pass never spans segments, so it has the same length, and rounds alike, after any hit.
  const llama_sampler_ptr sampler(llama_sampler_init_greedy());
  for (int done = static_cast<int>(restored) * kStep; done < count + kAnswerTokens;) {
    if (done == std::ssize(tokens)) {
      tokens.push_back(llama_sampler_sample(sampler.get(), context, -1));
      char text[256];
      const int size = llama_token_to_piece(vocab, tokens.back(), text, sizeof(text), 0, true);
      std::cout.write(text, std::max(size, 0));
    }
    const int length = std::min(kStep, static_cast<int>(tokens.size()) - done);
    if (llama_decode(context, llama_batch_get_one(&tokens[done], length))) Fail("a decode failed");
    done += length;
  }

  const kvtier::KeyChain keys = KeysOf(tokens);
  size_t published = 0;
  for (uint32_t position = restored; position < keys.size(); ++position) {
    const std::vector<uint8_t> data = Export(context, position);
    const kvtier::Source source{.position = position, .bytes = std::as_bytes(std::span(data))};
    const kvtier::PublishResult result = client.Store(space, keys, {&source, 1});
    if (!result.status.ok()) break;
    published += result.Count(kvtier::Outcome::kStored);
  }
  const size_t logit_bytes = llama_vocab_n_tokens(vocab) * sizeof(float);
  std::cout << "\nlast logits " << XXH3_64bits(llama_get_logits_ith(context, -1), logit_bytes)
            << "\nrestored " << restored << " segments, published " << published << '\n';
}
