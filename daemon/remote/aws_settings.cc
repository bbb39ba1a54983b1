#include "daemon/remote/aws_settings.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/errors.h"
#include "base/text.h"
#include "daemon/remote/curl_handle.h"
#include "daemon/remote/object_store.h"
#include "storage/small_file.h"

namespace kvtier::daemon {
namespace {

// For text that goes into a header or a URL.
bool IsOneWord(const std::string& text) { return std::ranges::all_of(text, absl::ascii_isgraph); }

absl::StatusOr<AwsCredentials> ReadProfile(const std::string& path) {
  std::string profile = FirstInEnvironment({"AWS_PROFILE"});
  if (profile.empty()) profile = "default";
  KVTIER_RETURN_IF_ERROR(CheckReadable("AWS_SHARED_CREDENTIALS_FILE", path));
  KVTIER_ASSIGN_OR_RETURN(const std::optional<std::string> file, ReadSmallFile(path));
  const std::string text = file.value_or("");
  std::map<std::string, std::string> values;
  bool inside = false;
  for (absl::string_view line : absl::StrSplit(text, '\n')) {
    line = absl::StripAsciiWhitespace(line);
    if (absl::StartsWith(line, "[")) inside = absl::StartsWith(line, "[" + profile + "]");
    const std::pair<absl::string_view, absl::string_view> pair =
        absl::StrSplit(line, absl::MaxSplits('=', 1));
    if (!inside) continue;
    values[absl::AsciiStrToLower(absl::StripAsciiWhitespace(pair.first))] =
        std::string(absl::StripAsciiWhitespace(pair.second));
  }
  AwsCredentials found{values["aws_access_key_id"], values["aws_secret_access_key"],
                       values["aws_session_token"]};
  if (!found.key_id.empty() && !found.secret.empty()) return found;
  return Invalid("the profile {} in {} needs aws_access_key_id and aws_secret_access_key",
                 Quoted(profile), Quoted(path));
}

}  // namespace

absl::StatusOr<AwsCredentials> AwsCredentials::Read() {
  AwsCredentials found{FirstInEnvironment({"AWS_ACCESS_KEY_ID"}),
                       FirstInEnvironment({"AWS_SECRET_ACCESS_KEY"}),
                       FirstInEnvironment({"AWS_SESSION_TOKEN"})};
  if (const std::string file = FirstInEnvironment({"AWS_SHARED_CREDENTIALS_FILE"});
      found.key_id.empty() && !file.empty()) {
    KVTIER_ASSIGN_OR_RETURN(found, ReadProfile(file));
  }
  if (found.key_id.empty() || found.secret.empty()) {
    return Invalid(
        "S3 needs credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
        "AWS_SHARED_CREDENTIALS_FILE");
  }
  if (!IsOneWord(found.key_id) || !IsOneWord(found.session_token))
    return Invalid("the access key's id or the session token has a space or a line break in it");
  return found;
}

absl::StatusOr<AwsServer> AwsServer::Read() {
  AwsServer server{FirstInEnvironment({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}),
                   FirstInEnvironment({"AWS_REGION", "AWS_DEFAULT_REGION"}),
                   FirstInEnvironment({"AWS_CA_BUNDLE"})};
  if (server.region.empty()) server.region = "us-east-1";
  if (!IsOneWord(server.region) || absl::StrContains(server.region, ':'))
    return Invalid("AWS_REGION is {}, which is not a region like us-east-1", Quoted(server.region));
  while (server.endpoint.ends_with('/')) server.endpoint.pop_back();
  if (server.endpoint.find_first_of("@?#") != std::string::npos)
    return Invalid("AWS_ENDPOINT_URL must not hold credentials or a query");
  if (!IsOneWord(server.endpoint) || (!absl::StartsWithIgnoreCase(server.endpoint, "https://") &&
                                      !absl::StartsWithIgnoreCase(server.endpoint, "http://"))) {
    return Invalid(
        "AWS_ENDPOINT_URL is {}; set it to the server's URL, which for Amazon's is "
        "https://s3.{}.amazonaws.com",
        server.endpoint.empty() ? "not set" : Quoted(server.endpoint), server.region);
  }
  KVTIER_RETURN_IF_ERROR(CheckReadable("AWS_CA_BUNDLE", server.ca_file));
  return server;
}

}  // namespace kvtier::daemon
