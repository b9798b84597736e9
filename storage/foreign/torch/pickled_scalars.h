// Converts the pickled dates, times, decimals, fractions and UUIDs of Python's standard library
// into typed values. Called by pickle::ValueOf.
#pragma once

#include "shardkeep/proto/value.pb.h"
#include "shardkeep/storage/foreign/torch/pickle_parser.h"

namespace shardkeep::pickle {

// If `node` is a date, a time, a timedelta, a Decimal, a Fraction or a UUID, sets `out` to its
// typed value and returns true. Returns false and leaves `out` alone for any other node, and for a
// time whose zone is neither a fixed offset nor one of zoneinfo's.
bool ReadStandardScalar(const Node& node, proto::Value& out);

}  // namespace shardkeep::pickle
