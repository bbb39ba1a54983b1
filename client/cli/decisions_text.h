#pragma once

#include <string>

#include "kvtier/v1/admin.pb.h"

namespace kvtier {

std::string DecisionsText(const v1::DecisionsReply& reply);

}  // namespace kvtier
