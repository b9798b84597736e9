// A recipe says how the tensors of a live model become the "published" tensors: those that its
// library, transformers or peft, would save. dcp/export/published_names.cc applies the recipe
// during an export to a Hugging Face folder.
//
// python/shardkeep/_huggingface/export_recipe.py derives the recipe and writes it as JSON. The
// engine receives it as an asset that is never written out.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/planner/box.h"

namespace shardkeep {

// The name of the asset that holds the recipe.
inline constexpr char kRecipeName[] = "shardkeep_recipe.json";

struct Recipe {
  // A box of a published tensor, and the box of a live tensor that has its elements.
  struct Cut {
    // The name and the shape of the live tensor.
    std::string source;
    Dims source_shape;
    // The box in the live tensor.
    Box from;
    // The box in the published tensor.
    Box to;
    // For each dimension of `to`, the dimension of `from` that runs along it. -1 means that there
    // is none, and `to` then has the extent 1 there. A transposed matrix has {1, 0}.
    Dims dims;
  };

  // One published tensor.
  struct Tensor {
    std::string name;
    // The name of the live tensor that is published unchanged under `name`, whatever its shape.
    // Empty if the published tensor is made of `cuts`.
    std::string source;
    // The published tensor that the loader ties this one to, or empty.
    std::string tied_to;
    // Whether the library's loader can do without this tensor.
    bool optional = false;
    // The shape, and the cuts that tile it. Both are set only if `source` is empty.
    Dims shape;
    std::vector<Cut> cuts;
  };

  // Parses the JSON of a recipe. Checks that each cut lies within both of its tensors, and that
  // each tensor's cuts tile it.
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
