#include "kvtier/keys.h"

#include <algorithm>
#include <tuple>

#include "base/sha256.h"

namespace kvtier {

KeyChain HashTokens(std::span<const uint32_t> tokens, Tokens tokens_per_segment,
                    const KeyContext& context) {
  std::vector<Media> media = context.media;
  std::sort(media.begin(), media.end(), [](const Media& a, const Media& b) {
    return std::tie(a.offset, a.digest) < std::tie(b.offset, b.digest);
  });
  auto next_media = media.begin();

  Digest key = FieldHasher()
                   .Add("scheme", kTokenHashScheme)
                   .Add("adapter", context.adapter)
                   .Add("salt", context.salt)
                   .Finish();
  KeyChain chain;
  const size_t step = tokens_per_segment.count();
  for (size_t end = step; step > 0 && end <= tokens.size(); end += step) {
    const auto bytes = std::as_bytes(tokens.subspan(end - step, step));
    FieldHasher hasher;
    hasher.Add("parent", AsText(key));
    hasher.Add("tokens", {reinterpret_cast<const char*>(bytes.data()), bytes.size()});
    for (; next_media != media.end() && next_media->offset < Tokens(end); ++next_media) {
      hasher.Add("media_offset", next_media->offset.count()).Add("media", next_media->digest);
    }
    key = hasher.Finish();
    chain.packed += AsText(key);
  }
  return chain;
}

}  // namespace kvtier
