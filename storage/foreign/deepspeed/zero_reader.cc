#include "shardkeep/storage/foreign/deepspeed/zero_reader.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/foreign/deepspeed/tag_folder.h"
#include "shardkeep/storage/foreign/deepspeed/zero_optimizer.h"
#include "shardkeep/storage/foreign/torch/archive_file.h"

namespace shardkeep {
namespace {

using pickle::Node;
using pickle::Nodes;

// The keys of a model file that hold the model and the optimizer, or say how they are laid out.
constexpr std::string_view kLayoutKeys[] = {
    "module",        "optimizer",           "buffer_names",          "param_shapes",
    "shared_params", "frozen_param_shapes", "frozen_param_fragments"};
// The keys of a model file that are None unless the run used the feature.
constexpr std::string_view kFeatureKeys[] = {"lr_scheduler", "data_sampler", "random_ltd"};

// A file of the tag folder, with its pickle.
struct StatesFile : ArchiveFile {
  const Node& Entry(std::string_view key) const { return saved->Entry(key); }

  // Returns the leaves of `node`, whose tensors must lie in this file.
  absl::StatusOr<TorchTree> TreeAt(const Node& node, const Path& base) {
    graph.root = &node;
    return TreeOf(graph, base);
  }

  pickle::Graph graph;
  // The saved dict.
  const Node* saved = nullptr;
};

absl::Status CheckDataParallel(const StatesFile& model) {
  const Node& degrees = model.Entry("checkpoint_parallel_dimensions");
  if (degrees.Entry("pp_degree").number > 1) return RefuseDeepSpeed("pipeline parallelism");
  if (degrees.Entry("tp_degree").number > 1 || model.Entry("mp_world_size").number > 1) {
    return RefuseDeepSpeed("tensor parallelism");
  }
  if (!model.Entry("num_experts").items.empty() || !model.Entry("ds_autoep_layers").items.empty()) {
    return RefuseDeepSpeed("mixture-of-experts layers");
  }
  if (pickle::PairsOf(model.Entry("module"))) return absl::OkStatus();
  return absl::DataLossError("it is no model file of DeepSpeed");
}

// The weights that one rank holds of the partitioned parameters, in the order of their adding.
struct PartitionedWeights {
  struct Item {
    std::string_view name;
    RankLeaf holding;
    // Whether `holding` has been moved into the RankMerge.
    bool is_taken = false;
  };

  void Add(std::string_view name, RankLeaf holding) {
    if (index.try_emplace(name, items.size()).second) items.push_back({name, std::move(holding)});
  }

  std::vector<Item> items;
  absl::flat_hash_map<std::string_view, size_t> index;
};

// Reads the ranks' files one rank at a time, and keeps no pickle but that of rank 0's model file.
class ZeroReader {
 public:
  ZeroReader(ForeignReader& checkpoint, TagFolder folder, const DeepSpeedKeys& keys)
      : checkpoint_(checkpoint), folder_(folder), keys_(keys) {}

  absl::Status Run() {
    SK_ASSIGN_OR_RETURN(first_, Open(folder_.ModelFile(0)));
    SK_RETURN_IF_ERROR(Blame(first_, CheckDataParallel(first_)));
    SK_RETURN_IF_ERROR(first_.Entry("param_shapes").is_none() ? Blame(first_, AddWithoutZero())
                                                              : AddRanks());
    const size_t before = checkpoint_.catalog().entries.size();
    SK_RETURN_IF_ERROR(Blame(first_, merge_.MoveTo(checkpoint_)));
    checkpoint_.MarkInterchangeable(before);
    checkpoint_.AddNotes(std::move(notes_));
    checkpoint_.AddRank(world_size_ - 1);
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<StatesFile> Open(const std::string& name) {
    StatesFile opened;
    SK_ASSIGN_OR_RETURN(opened.graph, opened.Open(checkpoint_, name));
    opened.saved = opened.graph.root;
    if (opened.archive->zip() == nullptr) {
      SK_RETURN_IF_ERROR(checkpoint_.AddSamplesToId(opened.file));
    }
    return opened;
  }

  absl::Status Blame(const StatesFile& file, const absl::Status& status) const {
    return checkpoint_.BlameAny(file.file, status);
  }

  absl::Status AddTree(StatesFile& file, const Node& node, const Path& base) {
    SK_ASSIGN_OR_RETURN(TorchTree tree, file.TreeAt(node, base));
    for (TorchLeaf& leaf : tree.leaves) SK_RETURN_IF_ERROR(AddLeaf(file, std::move(leaf)));
    std::ranges::move(tree.notes, std::back_inserter(notes_));
    return absl::OkStatus();
  }

  absl::Status AddLeaf(const StatesFile& file, TorchLeaf leaf) {
    if (leaf.kind == TorchLeaf::Kind::kReference) {
      return absl::DataLossError("it refers to another file");
    }
    merge_.Add(file.HoldingOf(rank_, std::move(leaf)));
    return absl::OkStatus();
  }

  // Without ZeRO, the model file has the whole model and the optimizer's own state_dict.
  absl::Status AddWithoutZero() {
    if (folder_.has_model_per_rank) return RefuseDeepSpeed("ZeRO 3 and no optimizer");
    if (keys_.model) SK_RETURN_IF_ERROR(AddTree(first_, first_.Entry("module"), *keys_.model));
    if (const Node& optimizer = first_.Entry("optimizer"); !optimizer.is_none()) {
      SK_RETURN_IF_ERROR(AddTree(first_, optimizer, keys_.optimizer));
    }
    return AddOthers(first_);
  }

  absl::Status AddRanks() {
    for (rank_ = 0; rank_ < world_size_; ++rank_) {
      SK_ASSIGN_OR_RETURN(StatesFile states, Open(folder_.OptimizerFile(rank_)));
      visits_ = {MostVisits(first_.graph) + MostVisits(states.graph)};
      PartitionedWeights weights;
      const absl::StatusOr<ZeroOptimizer> optimizer = ZeroOptimizer::Of(states.graph);
      SK_RETURN_IF_ERROR(Blame(states, optimizer.status()));
      SK_RETURN_IF_ERROR(Blame(states, TakeWeights(states, *optimizer, weights)));
      if (rank_ == 0) {
        SK_RETURN_IF_ERROR(Blame(first_, AddModelFile(first_, weights)));
      } else if (folder_.has_model_per_rank) {
        SK_ASSIGN_OR_RETURN(StatesFile model, Open(folder_.ModelFile(rank_)));
        SK_RETURN_IF_ERROR(Blame(model, AddModelFile(model, weights)));
      } else {
        SK_RETURN_IF_ERROR(Blame(first_, AddModel({}, nullptr, weights)));
      }
      SK_RETURN_IF_ERROR(Blame(states, AddOptimizer(states, *optimizer)));
    }
    return absl::OkStatus();
  }

  // Sets `world_size_`, `buffers_` and `groups_` from rank 0's files.
  absl::Status LayOut(const ZeroOptimizer& optimizer) {
    world_size_ = optimizer.world_size();
    if (folder_.last_rank >= world_size_) {
      return MixedSaves(absl::StrCat("it was saved by ", Counted(world_size_, "rank"),
                                     ", and lies beside a file of rank ", folder_.last_rank));
    }
    if (first_.Entry("dp_world_size").number % world_size_ != 0) {
      return MixedSaves("the model file was saved by another number of ranks");
    }
    for (const Node* buffer : first_.Entry("buffer_names").items) {
      SK_RETURN_IF_ERROR(visits_.Add(0, std::ssize(buffer->text) / pickle::kBytesPerVisit));
      buffers_.insert(buffer->text);
    }
    const Node& shapes = first_.Entry("param_shapes");
    for (size_t g = 0; g < shapes.items.size(); ++g) {
      SK_ASSIGN_OR_RETURN(auto parameters, ZeroParametersIn(shapes[g], visits_));
      SK_ASSIGN_OR_RETURN(groups_.emplace_back(),
                          FlatGroup::Make(std::move(parameters), optimizer.is_stage_3(),
                                          world_size_, optimizer.GapsOf(g)));
    }
    return absl::OkStatus();
  }

  // Returns the contents of leaves that are plain values or tensors of one element.
  absl::StatusOr<std::string> ContentsOf(const StatesFile& file,
                                         const std::vector<TorchLeaf>& leaves) {
    SK_ASSIGN_OR_RETURN(const std::shared_ptr<ReadFile> handle, checkpoint_.Handle(file.file));
    std::string contents;
    for (const TorchLeaf& leaf : leaves) {
      contents += leaf.value;
      if (leaf.parts.empty() || Volume(leaf.shape) != 1) continue;
      SK_ASSIGN_OR_RETURN(const auto stored, file.archive->Locate(*handle, leaf.parts[0].tensor));
      SK_ASSIGN_OR_RETURN(const auto source, checkpoint_.SourceOf(file.file, stored));
      std::string element(SizeOf(leaf.dtype), '\0');
      SK_RETURN_IF_ERROR(Gather(stored, *source, {0, 1}, AsWritableBytes(element)));
      contents += element;
    }
    return contents;
  }

  // Checks that the rank's optimizer file belongs with the files so far, and puts its master
  // weights into `weights`.
  absl::Status TakeWeights(const StatesFile& states, const ZeroOptimizer& optimizer,
                           PartitionedWeights& weights) {
    if (optimizer.is_stage_3() != folder_.has_model_per_rank) {
      return MixedSaves("the model file is of another stage of ZeRO");
    }
    if (rank_ == 0) SK_RETURN_IF_ERROR(LayOut(optimizer));
    if (optimizer.world_size() != world_size_) {
      return MixedSaves("rank 0's file was saved by another number of ranks");
    }
    if (optimizer.weights().size() != groups_.size()) {
      return MixedSaves("the model file has another number of parameter groups");
    }
    SK_ASSIGN_OR_RETURN(const std::vector<TorchLeaf> marks, optimizer.Marks(visits_));
    SK_ASSIGN_OR_RETURN(const std::string contents, ContentsOf(states, marks));
    if (rank_ == 0) marks_ = contents;
    if (contents != marks_) return MixedSaves("rank 0's file has another step or other settings");
    for (size_t g = 0; g < groups_.size(); ++g) {
      SK_RETURN_IF_ERROR(TakeFlat(states, groups_[g], optimizer.weights()[g], weights));
    }
    return absl::OkStatus();
  }

  absl::Status TakeFlat(const StatesFile& file, FlatGroup& group, const TorchTensor& flat,
                        PartitionedWeights& weights) {
    SK_RETURN_IF_ERROR(group.MoveTo(rank_, flat.elements.shape[0]));
    for (size_t i = 0; i < group.parameters().size(); ++i) {
      TorchLeaf leaf = group.ShardsOf(i, flat);
      SK_RETURN_IF_ERROR(visits_.Add(0, 1 + std::ssize(leaf.parts)));
      weights.Add(group.parameters()[i].name->text, file.HoldingOf(rank_, std::move(leaf)));
    }
    return absl::OkStatus();
  }

  // ZeRO 3 cuts a frozen parameter like any other, and saves the rank's cut in the model file.
  absl::Status TakeFrozen(const StatesFile& model, PartitionedWeights& weights) {
    const Node& shapes = model.Entry("frozen_param_shapes");
    if (shapes.is_none()) return absl::OkStatus();
    SK_ASSIGN_OR_RETURN(const auto parameters, ZeroParametersIn(shapes, visits_));
    const Nodes cuts = pickle::PairsOf(model.Entry("frozen_param_fragments")).value_or(Nodes());
    for (size_t i = 0; i < parameters.size(); ++i) {
      const bool is_listed = 2 * i < cuts.size() && cuts[2 * i]->text == parameters[i].name->text;
      SK_ASSIGN_OR_RETURN(const std::optional<TorchTensor> cut,
                          is_listed ? TorchTensor::Of(*cuts[2 * i + 1]) : std::nullopt);
      if (!cut || cut->elements.shape.size() != 1) {
        return absl::DataLossError("it lacks its part of " +
                                   Quoted(std::string(parameters[i].name->text)));
      }
      SK_ASSIGN_OR_RETURN(FlatGroup alone,
                          FlatGroup::Make({parameters[i]}, true, world_size_, Node()));
      SK_RETURN_IF_ERROR(TakeFlat(model, alone, *cut, weights));
    }
    return absl::OkStatus();
  }

  absl::Status AddModelFile(StatesFile& model, PartitionedWeights& weights) {
    if (model.Entry("global_steps").number != first_.Entry("global_steps").number) {
      return MixedSaves("rank 0's file has another step");
    }
    if (keys_.model) {
      if (folder_.has_model_per_rank) SK_RETURN_IF_ERROR(TakeFrozen(model, weights));
      SK_ASSIGN_OR_RETURN(TorchTree module, model.TreeAt(model.Entry("module"), *keys_.model));
      if (rank_ == 0) notes_ = std::move(module.notes);
      SK_RETURN_IF_ERROR(AddModel(std::move(module.leaves), &model, weights));
    }
    return AddOthers(model);
  }

  // Adds the state_dict `module` of the file `model` in its own order, with `weights` in place of
  // its leaves of the same names. `model` is null for a rank that has no model file.
  absl::Status AddModel(std::vector<TorchLeaf> module, const StatesFile* model,
                        PartitionedWeights& weights) {
    if (!keys_.model) return absl::OkStatus();
    const Path& base = *keys_.model;
    const Nodes ties = pickle::PairsOf(first_.Entry("shared_params")).value_or(Nodes());
    for (size_t i = 0; i < ties.size(); i += 2) {
      const int64_t bytes = std::ssize(ties[i]->text) + std::ssize(ties[i + 1]->text);
      SK_RETURN_IF_ERROR(visits_.Add(0, 1 + bytes / pickle::kBytesPerVisit));
      const auto found = weights.index.find(ties[i + 1]->text);
      if (found == weights.index.end()) continue;
      RankLeaf alias = weights.items[found->second].holding;
      SK_RETURN_IF_ERROR(visits_.Add(0, std::ssize(alias.parts)));
      weights.Add(ties[i]->text, std::move(alias));
    }
    for (TorchLeaf& leaf : module) {
      const bool is_direct = leaf.path.size() == base.size() + 1;
      const auto found = weights.index.find(leaf.path.back().name());
      if (is_direct && found != weights.index.end()) {
        AddWeight(base, weights.items[found->second]);
      } else if (!is_direct || !IsPlaceholder(leaf)) {
        SK_RETURN_IF_ERROR(AddLeaf(*model, std::move(leaf)));
      }
    }
    for (PartitionedWeights::Item& weight : weights.items) AddWeight(base, weight);
    return absl::OkStatus();
  }

  void AddWeight(const Path& base, PartitionedWeights::Item& weight) {
    if (std::exchange(weight.is_taken, true) || (rank_ > 0 && weight.holding.parts.empty())) return;
    weight.holding.leaf.path = base;
    weight.holding.leaf.path.emplace_back(std::string(weight.name));
    merge_.Add(std::move(weight.holding));
  }

  // Returns whether a leaf of the state_dict is the empty tensor that ZeRO 3 leaves in place of a
  // parameter. No file has the data of such a parameter if it is neither optimized nor frozen.
  bool IsPlaceholder(const TorchLeaf& leaf) const {
    const std::string& name = leaf.path.back().name();
    return folder_.has_model_per_rank && leaf.shape == Dims{0} && !buffers_.contains(name) &&
           !name.ends_with("_extra_state");
  }

  absl::Status AddOptimizer(StatesFile& states, const ZeroOptimizer& optimizer) {
    SK_ASSIGN_OR_RETURN(std::vector<TorchLeaf> leaves,
                        optimizer.Leaves(groups_, keys_.optimizer, rank_ == 0, visits_));
    for (TorchLeaf& leaf : leaves) SK_RETURN_IF_ERROR(AddLeaf(states, std::move(leaf)));
    if (rank_ > 0 || optimizer.LossScaler().is_none() || !first_.Entry("loss_scaler").is_none()) {
      return absl::OkStatus();
    }
    Path path = keys_.others;
    path.emplace_back("loss_scaler");
    return AddTree(states, optimizer.LossScaler(), path);
  }

  // Adds the rest of a model file, into which DeepSpeed has merged the client state.
  absl::Status AddOthers(StatesFile& model) {
    const Nodes pairs = pickle::PairsOf(*model.saved).value_or(Nodes());
    Nodes others;
    for (size_t i = 0; i < pairs.size(); i += 2) {
      const Node* key = pairs[i];
      if (std::ranges::count(kLayoutKeys, key->text) > 0 ||
          (std::ranges::count(kFeatureKeys, key->text) > 0 && pairs[i + 1]->is_none())) {
        continue;
      }
      if (keys_.others.empty() && (key->text == "model" || key->text == "optim")) {
        key = &model.graph.AddText("client_" + std::string(key->text));
      }
      others.insert(others.end(), {key, pairs[i + 1]});
    }
    return AddTree(model, model.graph.AddDict(std::move(others)), keys_.others);
  }

  ForeignReader& checkpoint_;
  const TagFolder folder_;
  const DeepSpeedKeys& keys_;
  RankMerge merge_;
  std::vector<Note> notes_;
  // Rank 0's model file, which owns the parameters' names.
  StatesFile first_;
  int world_size_ = 1;
  std::vector<FlatGroup> groups_;
  absl::flat_hash_set<std::string_view> buffers_;
  // The contents of ZeroOptimizer::Marks on rank 0.
  std::string marks_;
  // The rank whose files are being read, and the budget for that rank.
  int rank_ = 0;
  pickle::Visits visits_;
};

}  // namespace

absl::Status AddDeepSpeed(ForeignReader& checkpoint, const std::vector<std::string>& names,
                          const DeepSpeedKeys& keys) {
  const absl::StatusOr<TagFolder> folder = TagFolder::Of(names);
  if (!folder.ok()) return Within(Quoted(checkpoint.CurrentFolder().path()), folder.status());
  return ZeroReader(checkpoint, *folder, keys).Run();
}

}  // namespace shardkeep
