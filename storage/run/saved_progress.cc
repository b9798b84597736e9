#include "shardkeep/storage/run/saved_progress.h"

#include <algorithm>
#include <cstring>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/checksum.h"
#include "shardkeep/base/status.h"
#include "shardkeep/proto/value.pb.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {
namespace {

using Count = absl::StatusOr<std::optional<int64_t>>;

constexpr int64_t kSampleSize = 256;
constexpr size_t kSampledTensors = 16;
// The names of a step counter, in order of preference.
constexpr std::initializer_list<const char*> kStepNames = {
    "global_step", "global_steps", "iteration", "step", "iter_num", "steps", "iter"};

// Returns the first bytes of the entry `number`: of a plain value, or of a tensor's first piece.
absl::StatusOr<std::string> ReadStart(CheckpointReader& checkpoint, int number) {
  const Entry& entry = checkpoint.catalog().entries[number];
  const Dims& shape = entry.shape;
  const Piece piece =
      entry.kind == EntryKind::kTensor
          ? PiecesToRead(entry, 0, {Dims(shape.size(), 0), Dims(shape.size(), 1)}).at(0)
          : Piece{entry.copies->layouts[0].lowest_rank()};
  SK_ASSIGN_OR_RETURN(const Extent extent,
                      checkpoint.Locate(checkpoint.catalog().StoredAs(number), 0, piece));
  SK_ASSIGN_OR_RETURN(const int64_t block, checkpoint.BlockSize(extent.file));
  SK_ASSIGN_OR_RETURN(const std::shared_ptr<ReadFile> file, checkpoint.Handle(extent.file));
  const int64_t size = std::min(extent.size, kSampleSize);
  const int64_t start = RoundDown(extent.offset, block);
  const int64_t stop = std::min(RoundUp(extent.offset + size, block),
                                checkpoint.summary().files[extent.file].data_size);
  SK_ASSIGN_OR_RETURN(const std::string blocks, ReadString(*file, start, stop - start));
  SK_ASSIGN_OR_RETURN(const auto damage,
                      checkpoint.FindDamage(extent.file, start, AsBytes(blocks)));
  if (damage) {
    return checkpoint.Blame(
        extent.file,
        absl::DataLossError("the checksum of " + Quoted(entry.path) + " does not match"));
  }
  return blocks.substr(extent.offset - start, size);
}

template <typename Number>
double NumberAt(const std::string& bytes) {
  Number number = 0;
  std::memcpy(&number, bytes.data(), sizeof number);
  return static_cast<double>(number);
}

// Returns the entry `number` as a count, if it is a number or a tensor of one number, and not
// negative. Fractions are cut off: an epoch of 1.5 is epoch 1.
Count ReadCount(CheckpointReader& checkpoint, int number) {
  const Entry& entry = checkpoint.catalog().entries[number];
  if (entry.kind == EntryKind::kPerRank || Volume(entry.shape) != 1) return std::nullopt;
  SK_ASSIGN_OR_RETURN(const std::string bytes, ReadStart(checkpoint, number));
  double count = -1;
  if (proto::Value value; entry.kind == EntryKind::kValue) {
    if (!value.ParseFromString(bytes)) return std::nullopt;
    if (value.has_integer() && value.integer() >= 0) return value.integer();
    if (value.has_real()) count = value.real();
  } else if (entry.dtype == DType::kInt64 || entry.dtype == DType::kInt32) {
    count = entry.dtype == DType::kInt64 ? NumberAt<int64_t>(bytes) : NumberAt<int32_t>(bytes);
  } else if (entry.dtype == DType::kFloat64 || entry.dtype == DType::kFloat32) {
    count = entry.dtype == DType::kFloat64 ? NumberAt<double>(bytes) : NumberAt<float>(bytes);
  }
  if (!(count >= 0 && count < 0x1p53)) return std::nullopt;
  return static_cast<int64_t>(count);
}

class Counters {
 public:
  explicit Counters(CheckpointReader& checkpoint) : checkpoint_(checkpoint) {
    const std::vector<Entry>& entries = checkpoint.catalog().entries;
    for (int e = 0; e < std::ssize(entries); ++e) {
      if (Volume(entries[e].shape) != 1) continue;
      std::string name = Dotted(entries[e].path);
      if (!optimizer_step_ && name.ends_with(".step") && absl::StrContains(name, ".state.")) {
        optimizer_step_ = e;
      }
      has_groups_ |= absl::StrContains(name, "param_groups");
      if (entries[e].path.size() <= 2) entry_named_.emplace(std::move(name), e);
    }
  }

  bool has_optimizer() const { return has_groups_ || optimizer_step_; }

  Count Find(std::initializer_list<const char*> names) const {
    for (const std::string holder : kCounterHolders) {
      for (const char* name : names) {
        const auto found = entry_named_.find(holder + name);
        if (found == entry_named_.end()) continue;
        SK_ASSIGN_OR_RETURN(const std::optional<int64_t> count,
                            ReadCount(checkpoint_, found->second));
        if (count) return count;
      }
    }
    return std::nullopt;
  }

  Count OptimizerSteps() const {
    if (!optimizer_step_) return std::nullopt;
    return ReadCount(checkpoint_, *optimizer_step_);
  }

 private:
  CheckpointReader& checkpoint_;
  absl::flat_hash_map<std::string, int> entry_named_;
  std::optional<int> optimizer_step_;
  bool has_groups_ = false;
};

}  // namespace

absl::StatusOr<SavedProgress> ProgressOf(CheckpointReader& checkpoint) {
  const CheckpointReader::Summary& summary = checkpoint.summary();
  if (const std::optional<RunRecord>& run = summary.run) {
    return SavedProgress{{run->label.step, run->label.epoch}, true, true, true};
  }
  const Counters counters(checkpoint);
  SK_ASSIGN_OR_RETURN(const std::optional<int64_t> step, counters.Find(kStepNames));
  SK_ASSIGN_OR_RETURN(const std::optional<int64_t> global,
                      counters.Find({"global_step", "global_steps"}));
  SK_ASSIGN_OR_RETURN(const std::optional<int64_t> epoch, counters.Find({"epoch"}));
  SavedProgress saved{ProgressIn(summary.name).value_or(Progress()), step || epoch,
                      counters.has_optimizer(), global.has_value()};
  SK_ASSIGN_OR_RETURN(saved.optimizer_steps, counters.OptimizerSteps());
  Progress& progress = saved.progress;
  if (epoch) progress.epoch = epoch;
  if (step) progress.step = step;
  // The N of Accelerate's checkpoint_N counts saves, not steps.
  const bool counts_saves = summary.name.starts_with("checkpoint_") &&
                            summary.catalog.quirks.IsSidePart({"random_states"});
  if (!progress.step && !counts_saves && progress.ordinal <= kLargestStep)
    progress.step = progress.ordinal;
  saved.step_is_optimizers = !progress.step && saved.optimizer_steps;
  if (saved.step_is_optimizers) progress.step = saved.optimizer_steps;
  return saved;
}

absl::StatusOr<uint64_t> SampleHashOf(CheckpointReader& checkpoint) {
  std::vector<int> tensors;
  const std::vector<Entry>& entries = checkpoint.catalog().entries;
  for (int e = 0; e < std::ssize(entries); ++e) {
    if (entries[e].bytes() > 0 && !entries[e].shape.empty()) tensors.push_back(e);
  }
  std::string samples;
  const size_t count = std::min(tensors.size(), kSampledTensors);
  for (size_t i = 0; i < count; ++i) {
    SK_ASSIGN_OR_RETURN(const std::string start,
                        ReadStart(checkpoint, tensors[i * tensors.size() / count]));
    samples += start;
  }
  return Checksum(samples);
}

}  // namespace shardkeep
