#include "shardkeep/dcp/run/added_parts.h"

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/stateful.h"

namespace shardkeep {
namespace {

// Wraps a stateful object that is the whole state, so that it is saved with one more top-level key
// beside its own.
class ObjectWithPart final : public Stateful {
 public:
  ObjectWithPart(State::Object object, const char* key, Map part)
      : object_(std::move(object)), key_(key), part_(std::move(part)) {}

  absl::StatusOr<State> Capture() override {
    SK_ASSIGN_OR_RETURN(State state, object_->Capture());
    SK_RETURN_IF_ERROR(AddPart(key_, part_, state));
    return state;
  }
  absl::Status Restore(State loaded) override { return object_->Restore(std::move(loaded)); }
  absl::StatusOr<Remarks> Remark() override { return object_->Remark(); }
  std::vector<State::Tensor> SteppedParameters() override { return object_->SteppedParameters(); }

 private:
  State::Object object_;
  const char* key_;
  Map part_;
};

}  // namespace

absl::Status AddPart(const char* key, Map part, State& whole) {
  if (part.empty()) return absl::OkStatus();
  if (const auto* object = whole.As<State::Object>(); object != nullptr && *object != nullptr) {
    whole = std::make_shared<ObjectWithPart>(*object, key, std::move(part));
    return absl::OkStatus();
  }
  // A state that is neither an object nor a map is left for the save to refuse.
  if (whole.As<Map>() == nullptr) return absl::OkStatus();
  if (whole.Find({key}) != nullptr) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the state has the key ", Quoted(std::string(key)),
        ", under which the Checkpointer saves its assets or a callback's extras. Rename that key"));
  }
  whole[key] = std::move(part);
  return absl::OkStatus();
}

}  // namespace shardkeep
