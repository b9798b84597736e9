// The files that go with a model's weights: its config, its tokenizer and the like.
#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/storage/location.h"

namespace shardkeep {

// Contents by file name.
using Assets = std::map<std::string, std::string>;

// The part of a saved state that holds them, as bytes.
inline constexpr char kAssetsKey[] = "_assets";
// The top-level key of what a Checkpointer's `on_state_captured` adds.
inline constexpr char kExtrasKey[] = "_callbacks";

// One file, or those of a folder that IsAsset accepts, of which there may be none.
absl::StatusOr<Assets> ReadAssets(const Location& location);

// The rest is internal. Judges by the extension. Weights, their index and a trainer's own state are
// not.
bool IsAsset(const std::string& name);

// Those assets of a folder that a model is not usable without. The others may be anyone's files.
absl::StatusOr<Assets> ReadConfigAndTokenizer(const Location& folder);

// Refuses a name that leads out of a folder, or that a checkpoint's own files could have.
absl::Status CheckAssets(const Assets& assets);

}  // namespace shardkeep
