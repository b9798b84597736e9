// Giving a model's tensors the names and the layout that transformers and peft publish.
#pragma once

#include "absl/status/status.h"
#include "shardkeep/dcp/export/selection.h"
#include "shardkeep/storage/foreign/export_layout.h"

namespace shardkeep {

// Follows the recipe among the assets of `contents`, if there is one, and takes it out of them.
// Refuses a selection from which the stock loader would make weights anew. `was_published` says
// that the origin is itself a Hugging Face folder.
absl::Status UsePublishedNames(const ExportOptions& options, bool was_published,
                               Selection& selection, Contents& contents);

}  // namespace shardkeep
