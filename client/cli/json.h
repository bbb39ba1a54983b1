#pragma once

#include <string>

namespace google::protobuf {
class Message;
}  // namespace google::protobuf

namespace kvtier {

// Every field under its name in the .proto file. Unlike Protobuf's own JSON, 64-bit integers are
// numbers, so that jq can compare them.
std::string ToJson(const google::protobuf::Message& message, bool one_line = false);

}  // namespace kvtier
