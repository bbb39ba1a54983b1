#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kvtier {

// Puts untrusted text in double quotes, escaped so that it cannot break out of a log line or send
// commands to a terminal.
std::string Quoted(std::string_view text);

// "12.5%", or "-" when the whole is zero.
std::string Percent(uint64_t part, uint64_t whole);

}  // namespace kvtier
