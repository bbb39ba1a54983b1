#include <google/protobuf/message.h>

#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "client/cli/listing.h"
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
    case FieldDescriptor::CPPTYPE_UINT32:
      return KVTIER_GET(UInt32);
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

// Adds the fields that mean something for a sum of namespaces.
Json WithUsage(Json object, const v1::NamespaceRow& sum) {
  Json usage = ObjectOf(sum);
  for (const char* field :
       {"id", "tenant", "model", "tokens_per_segment", "shards", "differing_fields", "workers"})
    usage.erase(field);
  object.update(usage);
  return object;
}

// In ASCII, so that a name's control characters never reach a terminal.
std::string Dump(const Json& json, bool one_line) {
  return json.dump(one_line ? -1 : 2, ' ', /*ensure_ascii=*/true);
}

}  // namespace

std::string ToJson(const google::protobuf::Message& message, bool one_line) {
  return Dump(ObjectOf(message), one_line);
}

std::string ListingJson(const Listing& listing) {
  Json json = Json::object();
  if (listing.interval_seconds) json["interval_seconds"] = *listing.interval_seconds;
  for (const char* part : {"tenants", "models", "namespaces", "workers"})
    json[part] = Json::array();
  for (const Listing::Tenant& tenant : listing.tenants)
    json["tenants"].push_back(WithUsage(ObjectOf(tenant.row), tenant.sum));
  for (const v1::NamespaceRow& sum : listing.models)
    json["models"].push_back(WithUsage({{"name", sum.model()}}, sum));
  for (const v1::NamespaceRow& row : listing.namespaces)
    json["namespaces"].push_back(ObjectOf(row));
  for (const v1::WorkerRow& row : listing.workers) json["workers"].push_back(ObjectOf(row));
  return Dump(json, /*one_line=*/listing.interval_seconds.has_value());
}

}  // namespace kvtier
