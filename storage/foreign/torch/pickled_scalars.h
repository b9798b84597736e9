// The dates, times, numbers and UUIDs of Python's standard library, as a pickle has them.
#pragma once

#include "shardkeep/proto/value.pb.h"
#include "shardkeep/storage/foreign/torch/pickle_parser.h"

namespace shardkeep::pickle {

// Makes `out` the typed value. Returns false, and leaves it, for any other node, and for a time in
// a zone that is neither a fixed offset nor one of zoneinfo's.
bool ReadStandardScalar(const Node& node, proto::Value& out);

}  // namespace shardkeep::pickle
