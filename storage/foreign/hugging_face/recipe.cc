#include "shardkeep/storage/foreign/hugging_face/recipe.h"

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/foreign/json.h"

namespace shardkeep {
namespace {

constexpr int kRecipeVersion = 1;
// The most cuts of one tensor. The check for overlaps compares every pair of them.
constexpr size_t kMostCuts = 4096;

Dims DimsInRecipe(const nlohmann::json& holder, const char* key) {
  const auto numbers = holder.at(key).get<std::vector<int64_t>>();
  return Dims(numbers.begin(), numbers.end());
}

absl::StatusOr<Recipe::Cut> ParseCut(const nlohmann::json& given, const Dims& shape) {
  Recipe::Cut cut;
  cut.source = given.at("source").get<std::string>();
  cut.source_shape = DimsInRecipe(given, "source_shape");
  cut.to = Box{DimsInRecipe(given, "at"), DimsInRecipe(given, "size")};
  cut.from = Box{DimsInRecipe(given, "start"), Dims(cut.source_shape.size(), 1)};
  cut.dims = DimsInRecipe(given, "dims");
  SK_RETURN_IF_ERROR(CheckShape(cut.source_shape));
  bool fits = cut.to.FitsIn(shape) && cut.dims.size() == shape.size();
  std::vector<bool> taken(cut.source_shape.size(), false);
  for (size_t d = 0; fits && d < shape.size(); ++d) {
    const int64_t along = cut.dims[d];
    if (along < 0) {
      fits = cut.to.shape[d] == 1;
    } else if (along >= std::ssize(taken) || taken[along]) {
      fits = false;
    } else {
      taken[along] = true;
      cut.from.shape[along] = cut.to.shape[d];
    }
  }
  if (!fits || !cut.from.FitsIn(cut.source_shape)) {
    return absl::InvalidArgumentError("a cut does not fit its tensors");
  }
  return cut;
}

absl::Status ParseCuts(const nlohmann::json& given, Recipe::Tensor& tensor) {
  tensor.shape = DimsInRecipe(given, "shape");
  SK_RETURN_IF_ERROR(CheckShape(tensor.shape));
  const nlohmann::json& cuts = given.at("cuts");
  if (cuts.empty() || cuts.size() > kMostCuts) {
    return absl::InvalidArgumentError(absl::StrCat("it must have from 1 to ", kMostCuts, " cuts"));
  }
  int64_t covered = 0;
  for (const nlohmann::json& item : cuts) {
    SK_ASSIGN_OR_RETURN(Recipe::Cut cut, ParseCut(item, tensor.shape));
    for (const Recipe::Cut& earlier : tensor.cuts) {
      if (Intersect(earlier.to, cut.to)) return absl::InvalidArgumentError("its cuts overlap");
    }
    covered += cut.to.Volume();
    tensor.cuts.push_back(std::move(cut));
  }
  if (covered != Volume(tensor.shape)) return absl::InvalidArgumentError("its cuts leave a gap");
  return absl::OkStatus();
}

absl::StatusOr<Recipe> RecipeIn(const nlohmann::json& given) {
  if (given.at("version").get<int64_t>() != kRecipeVersion) {
    return absl::UnimplementedError("it is of a later version of Shardkeep");
  }
  Recipe recipe;
  recipe.refusal = given.value("refusal", std::string());
  recipe.config = given.value("config", std::string());
  recipe.is_adapter = given.value("adapter", false);
  for (const nlohmann::json& item : given.at("tensors")) {
    Recipe::Tensor& tensor = recipe.tensors.emplace_back();
    tensor.name = item.at("name").get<std::string>();
    tensor.source = item.value("source", std::string());
    tensor.tied_to = item.value("tied_to", std::string());
    tensor.optional = item.value("optional", false);
    if (!tensor.source.empty()) continue;
    SK_RETURN_IF_ERROR(Within(Quoted(tensor.name), ParseCuts(item, tensor)));
  }
  return recipe;
}

}  // namespace

absl::StatusOr<Recipe> Recipe::Parse(std::string_view text) {
  SK_ASSIGN_OR_RETURN(const nlohmann::json given, ParseJsonObject(text, "it"));
  try {
    return RecipeIn(given);
  } catch (const nlohmann::json::exception& error) {
    return absl::InvalidArgumentError("it is no recipe: " + Printable(error.what()));
  }
}

}  // namespace shardkeep
