// Translation between protocol messages and the project's own types, for daemon and client.
// FromProto does not validate; the type's own Validate does.
#pragma once

#include "kvtier/layout.h"
#include "kvtier/namespace.h"
#include "kvtier/results.h"
#include "kvtier/v1/cache.pb.h"

namespace kvtier {

void ToProto(const NamespaceSpec& spec, v1::OpenNamespaceRequest& out);
NamespaceSpec FromProto(const v1::OpenNamespaceRequest& request);

void ToProto(const Layout& layout, v1::Layout& out);
Layout FromProto(const v1::Layout& layout);

void ToProto(const Footprint& footprint, v1::Placement& out);
Footprint FromProto(const v1::Placement& placement);

void ToProto(const Hit& hit, v1::Hit& out);
Hit FromProto(const v1::Hit& hit);

void ToProto(const Miss& miss, v1::Miss& out);
Miss FromProto(const v1::Miss& miss);

void ToProto(const Timings& timings, v1::Timings& out);
Timings FromProto(const v1::Timings& timings);

v1::Outcome ToProto(Outcome outcome);
Outcome FromProto(v1::Outcome outcome);

v1::Shortfall ToProto(Shortfall shortfall);
Shortfall FromProto(v1::Shortfall shortfall);

}  // namespace kvtier
