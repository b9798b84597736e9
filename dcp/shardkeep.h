// Everything that a trainer needs. Start reading at dcp/checkpointer.h or dcp/checkpoint.h.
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
