// The daemon's replies, as text for people and as JSON for programs.
#pragma once

#include <string>

#include "base/size_text.h"
#include "kvtier/v1/admin.pb.h"

namespace kvtier {

// A line for each thing that the reload left undone.
std::string ReloadTroubles(const v1::ReloadStatus& reload);
std::string StatusText(const v1::StatusReply& status);
std::string CheckText(const v1::CheckReply& check);
std::string DecisionsText(const v1::DecisionsReply& reply);

inline std::string Size(uint64_t bytes) { return FormatSize(Bytes(bytes)); }

// Every field under its name in the .proto file. Unlike Protobuf's own JSON, 64-bit integers are
// numbers, so that jq can compare them.
std::string ToJson(const google::protobuf::Message& message, bool one_line = false);

}  // namespace kvtier
