// The one header that a C++ trainer includes, as <shardkeep/shardkeep.h>. Start reading at
// dcp/checkpointer.h for a training run, or at dcp/checkpoint.h for a single checkpoint.
#pragma once

// IWYU pragma: begin_exports
#include "shardkeep/dcp/async.h"
#include "shardkeep/dcp/checkpoint.h"
#include "shardkeep/dcp/checkpointer.h"
#include "shardkeep/dcp/export.h"
#include "shardkeep/dcp/stateful.h"
#include "shardkeep/dcp/tools.h"
#include "shardkeep/dcp/torch/adapters.h"
#include "shardkeep/dcp/transfer.h"
#include "shardkeep/storage/memory_store.h"
#include "shardkeep/storage/posix_store.h"
#include "shardkeep/storage/s3_store.h"
// IWYU pragma: end_exports
