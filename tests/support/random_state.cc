#include "support/random_state.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "support/oracle.h"
#include "support/tensors.h"

namespace shardkeep::testing {
namespace {

constexpr int kTensors = 6;

// Mostly tiny and awkward; now and then large enough to span blocks, windows and buffers.
Dims RandomShape(Random& random) {
  if (random.OneIn(60)) {
    const int64_t rows = random.OneIn(2) ? random.Between(2, 6) : random.Between(100, 900);
    return {rows, random.Between(100'000, 500'000) / rows};
  }
  Dims shape(random.Between(0, 4));
  for (int64_t& extent : shape) extent = random.OneIn(25) ? 0 : random.Between(1, 9);
  return shape;
}

std::pair<DType, Dims> RandomTensor(Random& tensors) {
  const auto dtype = static_cast<DType>(tensors.Between(
      0, tensors.OneIn(4) ? kDTypeCount - 1 : static_cast<int>(DType::kComplex128)));
  return {dtype, RandomShape(tensors)};
}

// Sets `strides` to row-major ones, or to ones with the dimensions in any order and gaps between
// them. Returns how many elements of storage such a tensor needs.
int64_t RandomStrides(Random& random, const Dims& shape, Dims& strides) {
  strides = RowMajorStrides(shape);
  if (random.OneIn(2)) return Volume(shape);
  int64_t span = random.Between(1, 2);
  for (const int d : random.Permutation(static_cast<int>(shape.size()))) {
    strides[d] = span;
    span *= shape[d] + random.Between(0, 1);
  }
  return span;
}

// Returns the byte that a tensor holds at `position`. The byte is never 0, which is what memory
// holds before it is filled.
std::byte ByteAt(int tensor, int64_t position) {
  const uint64_t mixed = (static_cast<uint64_t>(position) * 8 + tensor + 1) * 0x9E3779B97F4A7C15;
  return static_cast<std::byte>((mixed >> 40) % 255 + 1);
}

}  // namespace

RandomState::RandomState(uint64_t seed, int variant, int rank, int ranks, Memory* other)
    : seed_(seed) {
  Random tensors(seed);
  Random layouts(seed * 1000 + variant + 1);
  Random memory(seed * 1000 + variant + 100 * static_cast<uint64_t>(rank));
  for (int t = 0; t < kTensors; ++t) {
    const auto [dtype, shape] = RandomTensor(tensors);
    const std::optional<Holding> holding = RandomLayout(layouts, shape, ranks)[rank];
    if (!holding) continue;

    const Dims& local = holding->local_shape;
    const int64_t size = SizeOf(dtype);
    Dims strides;
    const int64_t lead = memory.Between(0, 3);
    const int64_t span = lead + RandomStrides(memory, local, strides) + 1;
    Memory* home = other != nullptr && !memory.OneIn(4) ? other : &Memory::Host();
    const State::Tensor storage = home->Zeros(span, dtype);
    Local& added = locals_.emplace_back(
        Local{home, storage->Open(Access::kWrite)->data, std::vector<std::byte>(span * size)});
    Dims position(local.size(), 0);
    const Dims origin = position;
    for (const int64_t element : holding->elements) {
      const int64_t at = lead + Displacement(origin, position, strides);
      for (int64_t b = 0; element >= 0 && b < size; ++b)
        added.expected[at * size + b] = ByteAt(t, element * size + b);
      NextCoordinate(local, position);
    }
    const State::Tensor tensor = Strided(storage, local, strides, lead);
    state_[t] = holding->sharding ? State(DTensor(tensor, *holding->sharding)) : State(tensor);
  }
  // Keeps the state from being an empty map, which a load would replace.
  state_["seed"] = None();
}

void RandomState::Fill() {
  for (const Local& local : locals_) local.memory->Write(local.data, local.expected);
  state_["seed"] = seed_;
}

absl::Status RandomState::Check() const {
  for (size_t i = 0; i < locals_.size(); ++i) {
    const auto& [memory, data, expected] = locals_[i];
    if (memory->Read(data, std::ssize(expected)) == expected) continue;
    return absl::InternalError(absl::StrCat("seed ", seed_, ": local tensor ", i, " is wrong"));
  }
  return *state_.Find({"seed"}) == State(seed_) ? absl::OkStatus()
                                                : absl::InternalError("the value is wrong");
}

absl::Status RandomState::CheckFull(uint64_t seed, const State& full) {
  Random tensors(seed);
  for (int t = 0; t < kTensors; ++t) {
    const auto [dtype, shape] = RandomTensor(tensors);
    const State* tensor = full.Find({t});
    const View view = tensor == nullptr ? View() : ViewOf(*tensor);
    bool right = tensor != nullptr && view.dtype == dtype && view.shape == shape;
    for (int64_t b = 0; right && b < Volume(shape) * SizeOf(dtype); ++b) {
      right = view.data[b] == ByteAt(t, b);
    }
    if (!right)
      return absl::InternalError(absl::StrCat("seed ", seed, ": tensor ", t, " is wrong"));
  }
  return absl::OkStatus();
}

absl::Status MoveEveryWay(uint64_t seed, const Location& path,
                          const std::shared_ptr<Communicator>& comm, Memory* other) {
  // A wrong result on one rank must not keep it from the calls that follow.
  absl::Status checked;
  int variant = 0;
  const auto make = [&] { return RandomState(seed, variant++, comm->rank(), comm->size(), other); };
  const RunOptions run{.threads = seed % 3 == 0 ? 1 : 4};
  RandomState source = make();
  source.Fill();
  const SaveOptions saving{
      .fail_on_differing = true, .deferred = seed % 4 == 3, .comm = comm, .run = run};
  if (seed % 2 == 0) {
    SK_RETURN_IF_ERROR(Save(source.state(), path, saving).status());
  } else {
    SK_ASSIGN_OR_RETURN(const SaveHandle handle, SaveAsync(source.state(), path, saving));
    SK_RETURN_IF_ERROR(handle.Result().status());
  }
  for (const LoadMode mode :
       {LoadMode::kAuto, LoadMode::kDirect, LoadMode::kExchange, LoadMode::kRank0}) {
    RandomState loaded = make();
    SK_RETURN_IF_ERROR(
        Load(loaded.state(), path, {.mode = mode, .comm = comm, .run = run}).status());
    checked.Update(Within(ToString(mode), loaded.Check()));
  }

  RandomState resharded = make();
  SK_RETURN_IF_ERROR(
      Reshard(resharded.state(), source.state(), {.comm = comm, .run = run}).status());
  checked.Update(Within("reshard", resharded.Check()));

  SK_ASSIGN_OR_RETURN(const State full, Gather(resharded.state(), {.comm = comm, .run = run}));
  if (comm->rank() == 0) checked.Update(Within("gather", RandomState::CheckFull(seed, full)));
  if (comm->rank() != 0 && full != None()) checked.Update(absl::InternalError("gather: not None"));

  RandomState scattered = make();
  SK_RETURN_IF_ERROR(Scatter(scattered.state(), full, {.comm = comm, .run = run}).status());
  checked.Update(Within("scatter", scattered.Check()));
  checked.Update(Within("source", source.Check()));
  return checked;
}

}  // namespace shardkeep::testing
