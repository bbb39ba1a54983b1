#pragma once

#include <string>

#include "kvtier/v1/admin.pb.h"

namespace kvtier {

std::string CheckText(const v1::CheckReply& check);

}  // namespace kvtier
