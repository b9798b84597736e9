// Defines ChooseWriters of survey.h, which spreads the writing of replicated data over the ranks
// that hold it. dcp/save/save_plan.cc calls it on rank 0.
#include <algorithm>
#include <functional>
#include <queue>

#include "shardkeep/base/interner.h"
#include "shardkeep/planner/survey.h"

namespace shardkeep {
namespace {

// A shard that declared replicas share is not cut into parts of fewer bytes than this.
constexpr int64_t kSmallestCut = 1 << 20;
// Small entries go to a writer in batches of this size, so that a load finds them in few files.
constexpr int64_t kBatch = 256 << 10;
// The bytes that a plain value is assumed to take. The plan is cached, so it cannot depend on the
// actual size.
constexpr int64_t kValueWeight = 64;

// One way to write an entry without cutting its shards: one of the copies in
// Distribution::candidates, and a declared replica within that copy.
struct Choice {
  int candidate = 0;
  int replica = 0;
  // The rank that holds the first shard, which is the largest. That rank's load stands for the load
  // of the other ranks of this choice.
  int rank = 0;
};

// The entries that share one distribution, and the ways to write them.
struct Class {
  const Distribution* distribution = nullptr;
  std::vector<Choice> choices;
  std::vector<int> entries;
};

std::vector<Choice> ChoicesOf(const Distribution& distribution) {
  std::vector<Choice> choices;
  for (int c = 0; c < std::ssize(distribution.candidates); ++c) {
    const Layout& layout = distribution.candidates[c].layout;
    const MeshLayout* on_mesh = layout.on_mesh();
    if (on_mesh == nullptr) {
      choices.push_back({c, 0, layout.lowest_rank()});
      continue;
    }
    const Dims origin(on_mesh->placements.size(), 0);
    const int replicas = on_mesh->ReplicaCount();
    for (int r = 0; r < replicas; ++r) choices.push_back({c, r, on_mesh->RankOfReplica(origin, r)});
  }
  return choices;
}

// Returns the shape of the largest shard. For a table of boxes, returns a flat shape with the mean
// number of elements of a rank.
Dims ShardShape(const Entry& entry, const Layout& layout) {
  if (const MeshLayout* on_mesh = layout.on_mesh()) {
    return on_mesh->LocalShape(entry.shape, Dims(on_mesh->placements.size(), 0));
  }
  if (layout.table() == nullptr) return entry.shape;
  return {Volume(entry.shape) / std::max<int64_t>(1, std::ssize(layout.table()->ranks()))};
}

// Returns the rule that cuts a shard between its replicas. The cut is along the first dimension
// that is long enough, which keeps the parts contiguous in memory where possible.
WriterRule CutRule(const Dims& shard, int64_t bytes, int replicas) {
  const int64_t cuts = std::min<int64_t>(replicas, bytes / kSmallestCut);
  if (cuts < 2) return {};
  auto dim = std::ranges::find_if(shard, [&](int64_t n) { return n % cuts == 0 || n >= 8 * cuts; });
  if (dim == shard.end()) dim = std::ranges::max_element(shard);
  return {.cuts = static_cast<int>(std::min(cuts, *dim)),
          .cut_dim = static_cast<int>(dim - shard.begin())};
}

class Balancer {
 public:
  explicit Balancer(Catalog& catalog) : catalog_(catalog), load_(catalog.world_size, 0) {}

  // Chooses the writers of entries that share one distribution: the largest entry first, each to
  // the least loaded choice.
  void Assign(const Class& group) {
    const std::vector<Candidate>& candidates = group.distribution->candidates;
    const Layout& sample = candidates[0].layout;
    std::vector<std::pair<int64_t, int>> by_size;
    for (const int e : group.entries) {
      const Entry& entry = catalog_.entries[e];
      by_size.emplace_back(entry.kind == EntryKind::kTensor
                               ? Volume(ShardShape(entry, sample)) * SizeOf(entry.dtype)
                               : kValueWeight,
                           e);
    }
    std::ranges::stable_sort(by_size, std::greater(), &std::pair<int64_t, int>::first);

    std::vector<std::shared_ptr<const Copies>> copies(candidates.size());
    const auto store = [&](int e, int candidate, const WriterRule& rule) {
      if (copies[candidate] == nullptr) {
        copies[candidate] = std::make_shared<Copies>(Copies{{candidates[candidate].layout}, {}});
      }
      catalog_.entries[e].copies = copies[candidate];
      catalog_.entries[e].rule = rule;
    };
    // A sharded entry with only one choice adds the same load to all its ranks, so it is not
    // counted.
    if (group.choices.size() == 1 && !sample.is_whole()) {
      for (const int e : group.entries) store(e, 0, {});
      return;
    }

    auto next = by_size.begin();
    if (candidates.size() == 1 && sample.on_mesh() != nullptr) {
      const int replicas = static_cast<int>(group.choices.size());
      for (int turn = 0; next != by_size.end(); ++next) {
        const auto [bytes, e] = *next;
        WriterRule rule = CutRule(ShardShape(catalog_.entries[e], sample), bytes, replicas);
        if (rule.cuts == 1) break;
        rule.first_replica = turn;
        for (int part = 0; part < rule.cuts; ++part, turn = (turn + 1) % replicas) {
          load_[group.choices[turn].rank] += bytes / rule.cuts;
        }
        store(e, 0, rule);
      }
    }

    using Slot = std::pair<int64_t, size_t>;
    std::priority_queue<Slot, std::vector<Slot>, std::greater<>> least_loaded;
    for (size_t i = 0; i < group.choices.size(); ++i) {
      least_loaded.emplace(load_[group.choices[i].rank], i);
    }
    while (next != by_size.end()) {
      const auto [before, i] = least_loaded.top();
      least_loaded.pop();
      const Choice& choice = group.choices[i];
      const int64_t enough = load_[choice.rank] + kBatch;
      for (; next != by_size.end() && load_[choice.rank] < enough; ++next) {
        load_[choice.rank] += next->first;
        store(next->second, choice.candidate, {.first_replica = choice.replica});
      }
      least_loaded.emplace(load_[choice.rank], i);
    }
  }

 private:
  Catalog& catalog_;
  std::vector<int64_t> load_;
};

std::shared_ptr<const Copies> AllCopies(const Distribution& distribution) {
  auto copies = std::make_shared<Copies>();
  for (const Candidate& candidate : distribution.copies()) {
    copies->layouts.push_back(candidate.layout);
  }
  return copies;
}

}  // namespace

Catalog ChooseWriters(Survey survey, const std::vector<Differing>& differing) {
  Catalog catalog{.world_size = survey.world_size,
                  .entries = std::move(survey.entries),
                  .quirks = {.free_of_pickles = !survey.has_pickles},
                  .notes = survey.notes};
  std::vector<Class> classes;
  Interner<const Distribution*> class_numbers;
  absl::flat_hash_map<const Distribution*, std::shared_ptr<const Copies>> all_copies;
  for (int e = 0; e < std::ssize(catalog.entries); ++e) {
    Entry& entry = catalog.entries[e];
    const Distribution* distribution = survey.distributions[e].get();
    if (entry.kind == EntryKind::kPerRank || entry.tied_to >= 0) continue;
    if (const auto found = std::ranges::lower_bound(differing, e, {}, &Differing::entry);
        found != differing.end() && found->entry == e) {
      entry.interchangeable = found->interchangeable;
      auto& copies = all_copies[distribution];
      if (copies == nullptr) copies = AllCopies(*distribution);
      entry.copies = copies;
      continue;
    }
    const auto [number, added] = class_numbers.Add(distribution);
    if (added) classes.push_back({distribution, ChoicesOf(*distribution), {}});
    classes[number].entries.push_back(e);
  }

  // Classes with the fewest choices go first, so that the others can even out the load.
  std::ranges::stable_sort(classes, {}, [](const Class& group) { return group.choices.size(); });
  Balancer balancer(catalog);
  for (const Class& group : classes) balancer.Assign(group);

  for (Entry& entry : catalog.entries) {
    if (entry.tied_to < 0) continue;
    entry.copies = catalog.entries[entry.tied_to].copies;
    entry.rule = catalog.entries[entry.tied_to].rule;
    entry.interchangeable = catalog.entries[entry.tied_to].interchangeable;
  }
  return catalog;
}

}  // namespace shardkeep
