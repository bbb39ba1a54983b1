#pragma once

#include <string>

#include "kvtier/v1/admin.pb.h"

namespace kvtier {

std::string StatusText(const v1::StatusReply& status);

}  // namespace kvtier
