// Defines Gather, Scatter and Reshard, which dcp/transfer.h declares for users and the Python
// binding. Each is a load whose source is a LiveState instead of files.
#include "shardkeep/dcp/transfer.h"

#include "absl/cleanup/cleanup.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/dcp/exchange/exchange.h"
#include "shardkeep/dcp/load/loader.h"
#include "shardkeep/dcp/load/source/live_state.h"

namespace shardkeep {
namespace {

// Returns `state`, or an empty map if `state` is None.
const State* OrEmpty(const State* state) {
  static const State& empty = *new State(Map());
  return state->As<None>() != nullptr ? &empty : state;
}

using Live = absl::StatusOr<std::unique_ptr<LiveState>>;

// Collective. Loads `state`, which is null if this rank wants nothing, from the LiveState that
// `open` returns. `call` names the public call, and `name` is what errors call the source.
absl::StatusOr<LoadReport> LoadLive(State* state, const std::string& call, const std::string& name,
                                    const LoadOptions& options,
                                    absl::FunctionRef<Live(Operation&)> open) {
  const std::unique_ptr<Backend> backend = MakeBackend();
  LoadReport report;
  bool modified = false;
  const auto body = [&](Operation& operation) -> absl::Status {
    SK_RETURN_IF_ERROR(operation.Agree(call, TermsOf(options)));
    ++operation.session().transfers;
    SK_ASSIGN_OR_RETURN(const std::unique_ptr<LiveState> live, open(operation));
    Loader loader(operation, live->source(), *live, *backend, options, modified);
    SK_ASSIGN_OR_RETURN(report, loader.Plan(state, name));
    SK_RETURN_IF_ERROR(live->SettleOverlaps(loader.requests()));
    SK_RETURN_IF_ERROR(loader.Receive());
    return loader.Finish(report);
  };
  const absl::Status status = Operation::Run(options.comm, options.run, body);
  return LoadResult(status, std::move(report), modified);
}

}  // namespace

absl::StatusOr<State> Gather(const State& state, const GatherOptions& options) {
  const std::unique_ptr<Backend> backend = MakeBackend();
  const auto full = std::make_shared<State>();
  const auto body = [&](Operation& operation) -> absl::Status {
    const ReplicaRules rules{options.replica_check, options.fail_on_differing};
    SK_RETURN_IF_ERROR(operation.Agree("Gather", rules.Terms()));
    ++operation.session().transfers;
    SK_ASSIGN_OR_RETURN(const auto live, LiveState::OfRanks(operation, *OrEmpty(&state), rules));
    const auto context =
        std::make_shared<LoadContext>(LoadContext{.source = live->source(),
                                                  .backend = *backend,
                                                  .reading = true,
                                                  .on_differing = options.on_differing});
    if (options.notes != nullptr) *options.notes = live->source().catalog().notes;
    const absl::Cleanup retain = [&] {
      operation.RetainIfAbandoned(context);
      operation.RetainIfAbandoned(full);
    };
    if (operation.rank() == 0) {
      SK_RETURN_IF_ERROR(operation.Work([&] { return GrowWhole(*context, {}, *full); }));
    }
    SK_RETURN_IF_ERROR(Exchange(operation, *live, context->plan.requests, backend.get(), [] {}));
    SK_RETURN_IF_ERROR(context->plan.DecodeValues());
    SK_RETURN_IF_ERROR(operation.Barrier());
    operation.Warn(context->matches.report.warnings);
    return absl::OkStatus();
  };
  SK_RETURN_IF_ERROR(Operation::Run(options.comm, options.run, body));
  return std::move(*full);
}

absl::StatusOr<LoadReport> Scatter(State& state, const State& full, const LoadOptions& options) {
  return LoadLive(&state, "Scatter", "the full state", options,
                  [&](Operation& operation) { return LiveState::OfRank0(operation, full); });
}

absl::StatusOr<LoadReport> Reshard(State& state, const State& source, const LoadOptions& options) {
  const Map* map = OrEmpty(&state)->As<Map>();
  return LoadLive(
      map != nullptr && map->empty() ? nullptr : &state, "Reshard", "the source", options,
      [&](Operation& operation) { return LiveState::OfRanks(operation, *OrEmpty(&source), {}); });
}

}  // namespace shardkeep
