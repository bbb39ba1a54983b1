#include "daemon/remote/config.h"

#include <curl/curl.h>

#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/errors.h"
#include "base/size_text.h"
#include "base/text.h"

namespace kvtier::daemon {
namespace {

constexpr size_t kLongestPrefix = 256;
constexpr std::string_view kAddressForms =
    "s3://BUCKET/PREFIX, valkey://HOST:PORT or, for TLS, valkeys://HOST:PORT";

// Empty if the URL has no such part.
std::string UrlPart(CURLU* url, CURLUPart which) {
  char* part = nullptr;
  if (curl_url_get(url, which, &part, 0) != CURLUE_OK) return "";
  return std::unique_ptr<char, decltype(&curl_free)>(part, curl_free).get();
}

// These characters need no escaping in a URL, a signature or a pattern for SCAN.
absl::Status CheckPlain(std::string_view what, const std::string& name) {
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '_' || c == '-';
  };
  if (name != "." && name != ".." && std::ranges::all_of(name, is_plain)) return absl::OkStatus();
  return Invalid("{} has {} in it; use letters, digits, dots, dashes and underscores", what,
                 Quoted(name));
}

absl::StatusOr<std::string> ParsePrefix(const std::string& path) {
  if (path.size() > kLongestPrefix)
    return Invalid("the prefix has {} bytes; the limit is {}", path.size(), kLongestPrefix);
  std::string prefix;
  for (const std::string& name :
       std::vector<std::string>(absl::StrSplit(path, '/', absl::SkipEmpty()))) {
    KVTIER_RETURN_IF_ERROR(CheckPlain("the prefix", name));
    prefix += name + "/";
  }
  return prefix;
}

absl::Status ApplyValkeyOption(const std::string& name, const std::string& value,
                               RemoteAddress& address) {
  constexpr std::chrono::seconds kLongestExpiry = std::chrono::days(365);
  if (name == "prefix") {
    KVTIER_ASSIGN_OR_RETURN(address.prefix, ParsePrefix(value));
  } else if (name == "expiry_seconds") {
    const absl::StatusOr<uint64_t> seconds = ParseCount(value, 1, kLongestExpiry.count());
    KVTIER_RETURN_IF_ERROR(Within(name, seconds.status()));
    address.expiry = std::chrono::seconds(*seconds);
  } else if (name == "user") {
    address.user = value;
  } else if (name == "cacert" || name == "cert" || name == "key") {
    if (!address.tls) return Invalid("{} is for TLS; begin the address with valkeys://", name);
    (name == "cacert" ? address.ca_file
     : name == "cert" ? address.certificate_file
                      : address.key_file) = value;
  } else {
    return Invalid(
        "the option {} is not one of prefix, expiry_seconds, user, cacert, cert and key; a "
        "password belongs in VALKEYCLI_AUTH",
        Quoted(name));
  }
  return absl::OkStatus();
}

absl::Status ReadValkeyParts(CURLU* url, RemoteAddress& address) {
  const std::string port = UrlPart(url, CURLUPART_PORT);
  address.place += ":" + (port.empty() ? "6379" : port);
  address.prefix = "kvtier/";
  std::string path = UrlPart(url, CURLUPART_PATH);
  std::erase(path, '/');
  if (!path.empty() && !absl::SimpleAtoi(path, &address.database)) {
    return Invalid("{} is not the number of a database; write a prefix as ?prefix=NAME",
                   Quoted(path));
  }
  const std::string query = UrlPart(url, CURLUPART_QUERY);
  for (const absl::string_view option : absl::StrSplit(query, '&', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> pair =
        absl::StrSplit(option, absl::MaxSplits('=', 1));
    KVTIER_RETURN_IF_ERROR(ApplyValkeyOption(pair.first, pair.second, address));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<RemoteAddress> RemoteAddress::Parse(const std::string& text) {
  if (text.find('@') != std::string::npos) {
    return Invalid(
        "the address has credentials in it, which other users could see; put Valkey's password in "
        "VALKEYCLI_AUTH and its user in ?user=NAME, or S3's in AWS_ACCESS_KEY_ID and "
        "AWS_SECRET_ACCESS_KEY");
  }
  const std::string trimmed(absl::StripAsciiWhitespace(text));
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> url(curl_url(), curl_url_cleanup);
  if (const CURLUcode code =
          curl_url_set(url.get(), CURLUPART_URL, trimmed.c_str(), CURLU_NON_SUPPORT_SCHEME);
      code != CURLUE_OK)
    return Invalid("it is not an address ({}); write {}", curl_url_strerror(code), kAddressForms);

  const std::string scheme = absl::AsciiStrToLower(UrlPart(url.get(), CURLUPART_SCHEME));
  RemoteAddress address{.text = trimmed.substr(0, trimmed.find_first_of("?#")),
                        .place = UrlPart(url.get(), CURLUPART_HOST)};
  if (scheme == "s3") {
    if (trimmed.find_first_of(":?#", scheme.size() + 1) != std::string::npos) {
      return Invalid(
          "an S3 address has only a bucket and a prefix; the server goes in AWS_ENDPOINT_URL");
    }
    KVTIER_RETURN_IF_ERROR(CheckPlain("the bucket's name", address.place));
    KVTIER_ASSIGN_OR_RETURN(address.prefix, ParsePrefix(UrlPart(url.get(), CURLUPART_PATH)));
    return address;
  }
  address.kind = Kind::kValkey;
  address.tls = scheme == "valkeys" || scheme == "rediss";
  if (!address.tls && scheme != "valkey" && scheme != "redis")
    return Invalid("{} is not a kind of store; write {}", Quoted(scheme), kAddressForms);
  KVTIER_RETURN_IF_ERROR(ReadValkeyParts(url.get(), address));
  return address;
}

}  // namespace kvtier::daemon
