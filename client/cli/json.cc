#include <google/protobuf/message.h>

#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "client/cli/output.h"

namespace kvtier {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using Json = nlohmann::ordered_json;

Json ObjectOf(const Message& message);

// `index` is -1 for a field that is not repeated.
Json ValueOf(const Message& message, const FieldDescriptor* field, int index) {
  const google::protobuf::Reflection& read = *message.GetReflection();
#define KVTIER_GET(Type) \
  (index < 0 ? read.Get##Type(message, field) : read.GetRepeated##Type(message, field, index))
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_BOOL:
      return KVTIER_GET(Bool);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return KVTIER_GET(Double);
    case FieldDescriptor::CPPTYPE_UINT64:
      return KVTIER_GET(UInt64);
    case FieldDescriptor::CPPTYPE_STRING:
      return KVTIER_GET(String);
    default:
      KVTIER_INVARIANT(field->cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE);
      return ObjectOf(KVTIER_GET(Message));
  }
#undef KVTIER_GET
}

Json ObjectOf(const Message& message) {
  Json object = Json::object();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* field = message.GetDescriptor()->field(i);
    Json& value = object[field->name()];
    if (field->is_repeated()) {
      value = Json::array();
      for (int index = 0; index < message.GetReflection()->FieldSize(message, field); ++index)
        value.push_back(ValueOf(message, field, index));
    } else if (!field->has_presence() || message.GetReflection()->HasField(message, field)) {
      value = ValueOf(message, field, -1);
    }
  }
  return object;
}

}  // namespace

std::string ToJson(const google::protobuf::Message& message, bool one_line) {
  return ObjectOf(message).dump(one_line ? -1 : 2);
}

}  // namespace kvtier
