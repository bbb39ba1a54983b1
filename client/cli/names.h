// Tenants, models and workers choose their own names. These functions put such a name on a terminal
// so that it cannot send commands, move a column or pass for another name.
#pragma once

#include <string>
#include <string_view>

namespace kvtier {

inline constexpr const char* kTenantFlagHelp = "This tenant alone; \"\" is the default tenant";

// A plain word as it is, and any other name in quotes, with escapes for the characters that cannot
// be seen. Beyond `most_columns`, which must be 7 or more, "..." replaces the middle.
std::string ShownName(std::string_view name, size_t most_columns);

// For a sentence: `tenant "a"` or `the default tenant`.
std::string TenantPhrase(std::string_view name);

// These two take UTF-8 without control characters.
size_t ColumnsOf(std::string_view text);
std::string_view FirstColumns(std::string_view text, size_t columns);

}  // namespace kvtier
