// Tells in which fields two namespaces differ, without keeping their descriptions.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kvtier/namespace.h"

namespace kvtier {

// The name and a short digest of each field that is set, apart from the model, the tenant and the
// shape. Never empty. docs/reference/disk-format.md gives the encoding.
std::string SummarizeFields(const NamespaceSpec& spec);

// Gives nothing if either summary is empty.
std::vector<std::string> DifferingFields(std::string_view one, std::string_view other);
std::vector<std::string> DifferingFields(const Shape& one, const Shape& other);

}  // namespace kvtier
