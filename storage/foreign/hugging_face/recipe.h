// How the tensors of a live model become those that its library publishes.
//
// The Python package derives a recipe from transformers or peft, and hands it over as an asset that
// is never written out. python/shardkeep/_recipe.py writes its JSON.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/planner/box.h"

namespace shardkeep {

inline constexpr char kRecipeName[] = "shardkeep_recipe.json";

struct Recipe {
  // A box of a published tensor, and the box of a live tensor that has its elements.
  struct Cut {
    std::string source;
    Dims source_shape;
    Box from;
    Box to;
    // For each dimension of `to`, the one of `from` that runs along it, or -1 if its extent is 1.
    Dims dims;
  };

  struct Tensor {
    std::string name;
    // The live tensor that this one is, whatever its shape. Empty if it is made of cuts.
    std::string source;
    // The published tensor that the loader ties this one to, or empty.
    std::string tied_to;
    // Whether the loader can do without it.
    bool optional = false;
    Dims shape;
    std::vector<Cut> cuts;
  };

  // Checks that each cut lies in both of its tensors, and that a tensor's cuts tile it.
  static absl::StatusOr<Recipe> Parse(std::string_view text);

  // Why the model cannot be published, or empty.
  std::string refusal;
  // The text of the model's config.json.
  std::string config;
  // Whether the tensors are a peft adapter: all of them are needed, and nothing else is written.
  bool is_adapter = false;
  std::vector<Tensor> tensors;
};

}  // namespace shardkeep
