// Assets: the files that go with a model's weights, such as its config and its tokenizer. A
// Checkpointer saves them inside the state, and an export writes them beside the weights. The
// functions are defined in storage/foreign/folders/assets.cc.
#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/storage/location.h"

namespace shardkeep {

// The contents of each asset, by file name.
using Assets = std::map<std::string, std::string>;

// The top-level key under which a saved state holds its assets, as bytes.
inline constexpr char kAssetsKey[] = "_assets";
// The top-level key under which a Checkpointer saves what its `on_state_captured` callback adds.
inline constexpr char kExtrasKey[] = "_callbacks";

// Reads the file at `location` or, for a folder, each of its files that IsAsset accepts. The result
// for a folder may be empty.
absl::StatusOr<Assets> ReadAssets(const Location& location);

// Internal. Returns whether a file of this name is an asset, judging by its extension. Hidden
// files, weights, their index and a trainer's own state are not assets.
bool IsAsset(const std::string& name);

// Internal. Reads only the assets of `folder` that a model is not usable without. The folder's
// other files may have nothing to do with the model.
absl::StatusOr<Assets> ReadConfigAndTokenizer(const Location& folder);

// Internal. Returns InvalidArgument if an asset's name leads out of a folder, or is one that a
// checkpoint's own files could have.
absl::Status CheckAssets(const Assets& assets);

}  // namespace shardkeep
