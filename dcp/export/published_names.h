// Gives a model's tensors their "published" names and shapes: those under which transformers and
// peft save them. exporter.cc calls UsePublishedNames for an export to a Hugging Face folder.
#pragma once

#include "absl/status/status.h"
#include "shardkeep/dcp/export/selection.h"
#include "shardkeep/storage/foreign/export_layout.h"

namespace shardkeep {

// Rewrites `selection` to have the published tensors. Strips wrapper prefixes such as "module." if
// the assets have a config or the model is an AveragedModel. Follows the Recipe among
// `contents.assets`, if there is one, and removes it from the assets. Also sets
// `contents.is_adapter` and `contents.loader_makes_ties`.
//
// Refuses a selection with which from_pretrained would give random values to some weights.
// `was_published` says whether the source is itself a Hugging Face folder.
absl::Status UsePublishedNames(const ExportOptions& options, bool was_published,
                               Selection& selection, Contents& contents);

}  // namespace shardkeep
