#include "shardkeep/dcp/exchange/schedule.h"

#include <algorithm>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/planner/proto_convert.h"
#include "shardkeep/proto/calls.pb.h"

namespace shardkeep {
namespace {

using Letters = Operation::Letters;
using Numbers = std::vector<int64_t>;

// An item of at least this size travels alone, so that it can go from tensor to tensor without a
// copy.
constexpr int64_t kLargeItem = 128 << 10;
// What stands in place of the receiving rank (the taker) of a broadcast, and means every rank but
// the one that serves.
constexpr int kEveryone = -1;

// Returns `request` as a serialized proto::Order. `order` is only scratch space, which saves
// allocations when there are many requests.
std::string EncodeOrder(const ReadRequest& request, proto::Order& order) {
  order.Clear();
  order.set_entry(request.entry);
  order.set_part(request.part);
  order.set_writer(request.writer);
  order.set_dtype(static_cast<int>(request.dtype));
  order.set_unsized(request.bytes != nullptr);
  if (!order.unsized()) {
    AppendBox(request.piece, *order.mutable_offsets(), *order.mutable_extents());
    AppendBox(request.Wanted(), *order.mutable_offsets(), *order.mutable_extents());
  }
  return order.SerializeAsString();
}

Order OrderFrom(const proto::Order& order) {
  const auto half = [](const Int64Column& column, int which) {
    const auto start = column.begin() + which * column.size() / 2;
    return Dims(start, start + column.size() / 2);
  };
  return {{.entry = order.entry(),
           .piece = {half(order.offsets(), 0), half(order.extents(), 0)},
           .dtype = static_cast<DType>(order.dtype()),
           .into = {.box = {half(order.offsets(), 1), half(order.extents(), 1)}},
           .part = order.part(),
           .writer = order.writer()},
          order.unsized()};
}

// The items that one serving rank gives one taker in one round. At most one buffer of bytes.
struct Parcel {
  int64_t round = 0;
  int server = 0;
  int taker = 0;
  int batch = -1;
  int64_t bytes = 0;
  std::vector<Item> items;
};

// The serving side of one rank, which merges the orders that it gets and cuts them into parcels.
class Server {
 public:
  Server(int rank, int ranks, std::vector<Order>& orders)
      : rank_(rank), ranks_(ranks), orders_(orders) {}

  // Takes the ranks' Orders messages. Equal orders become one.
  absl::Status TakeOrders(Letters& letters) {
    std::map<int, proto::Orders> lists;
    size_t most = 0;
    for (auto& [from, letter] : letters) {
      SK_RETURN_IF_ERROR(DecodePayload(letter, lists[from]));
      most += lists[from].orders_size();
    }
    orders_.reserve(most);
    absl::flat_hash_map<std::string_view, size_t> known(most);
    proto::Order order;
    for (auto& [from, list] : lists) {
      for (int i = 0; i < list.orders_size(); ++i) {
        const auto [found, added] = known.try_emplace(list.orders(i), orders_.size());
        if (added) {
          SK_RETURN_IF_ERROR(Parse(list.orders(i), "a message between ranks", order));
          orders_.push_back(OrderFrom(order));
          takers_.emplace_back();
        }
        takers_[found->second].push_back({from, list.requests(i)});
      }
    }
    return absl::OkStatus();
  }

  // Cuts the batches into parcels, and lists them in each taker's manifest of what it will get.
  // Each batch starts a new round.
  void Divide(const std::vector<Batch>& batches) {
    for (size_t o = 0; o < orders_.size(); ++o) {
      if (!orders_[o].unsized) continue;
      for (const Taker& taker : takers_[o]) {
        manifests_[taker.rank].add_sized_requests(taker.request);
        manifests_[taker.rank].add_sizes(orders_[o].request.piece.Volume());
      }
    }
    for (batch_ = 0; batch_ < std::ssize(batches); ++batch_) {
      first_round_ = std::ssize(largest);
      open_.clear();
      for (const Portion& portion : batches[batch_]) Give(portion);
    }
  }

  // Returns a serialized proto::Manifest for each taker, which says what this rank will send it.
  Letters Manifests() const {
    Letters letters;
    for (const auto& [taker, manifest] : manifests_) letters[taker] = EncodePayload(manifest);
    return letters;
  }

  std::vector<Parcel> parcels;
  // For each round, the bytes of the largest parcel that this rank sends to other ranks.
  Numbers largest;

 private:
  struct Taker {
    int rank = 0;
    int request = 0;
  };
  using Takers = absl::InlinedVector<Taker, 2>;

  // Adds a portion to the parcels of all its takers. A portion that every other rank wants is
  // broadcast, unless it has only one taker.
  void Give(const Portion& portion) {
    const Takers& takers = takers_[portion.order];
    // The takers are ordered by rank. One rank may take an order twice, for two of its tensors.
    const auto is_first_of_other_rank = [&](size_t i) {
      return takers[i].rank != rank_ && (i == 0 || takers[i - 1].rank != takers[i].rank);
    };
    Takers others;
    for (size_t i = 0; i < takers.size(); ++i) {
      if (is_first_of_other_rank(i)) others.push_back(takers[i]);
    }
    const bool broadcast = std::ssize(others) == ranks_ - 1 && ranks_ > 1 && takers.size() > 1;
    if (broadcast) Add(portion, kEveryone, others);
    for (size_t i = 0; i < takers.size(); ++i) {
      if (!broadcast || !is_first_of_other_rank(i)) Add(portion, takers[i].rank, {takers[i]});
    }
  }

  // Adds a portion to the parcels for `addressee`, a rank or kEveryone, splitting it where a parcel
  // is full.
  void Add(Portion portion, int addressee, const Takers& takers) {
    const int64_t size = SizeOf(orders_[portion.order].request.dtype);
    for (Range rest = portion.elements; rest.size() > 0; rest.start = portion.elements.stop) {
      Parcel& parcel = ParcelFor(addressee, size);
      portion.elements = {rest.start,
                          std::min(rest.stop, rest.start + (kBufferSize - parcel.bytes) / size)};
      parcel.items.push_back({portion, takers[0].request, portion.elements.size() * size});
      parcel.bytes += parcel.items.back().bytes;
      if (addressee == rank_) continue;
      largest[parcel.round] = std::max(largest[parcel.round], parcel.bytes);
      for (const Taker& taker : takers) {
        proto::Manifest& manifest = manifests_[taker.rank];
        manifest.add_rounds(parcel.round);
        manifest.add_broadcasts(addressee == kEveryone);
        manifest.add_requests(taker.request);
        manifest.add_starts(portion.elements.start);
        manifest.add_stops(portion.elements.stop);
      }
    }
  }

  // Returns the addressee's latest parcel of this batch, or a new parcel if there is none with
  // `room` bytes free.
  Parcel& ParcelFor(int addressee, int64_t room) {
    const auto [found, added] = open_.try_emplace(addressee, parcels.size());
    if (!added && parcels[found->second].bytes + room <= kBufferSize) return parcels[found->second];
    const int64_t round = added ? first_round_ : parcels[found->second].round + 1;
    largest.resize(std::max(std::ssize(largest), round + 1), 0);
    found->second = parcels.size();
    return parcels.emplace_back(Parcel{round, rank_, addressee, batch_});
  }

  int rank_;
  int ranks_;
  std::vector<Order>& orders_;
  // The takers of each order.
  std::vector<Takers> takers_;
  // The batch that Divide is at, its first round, and the position in `parcels` of each addressee's
  // latest parcel of that batch.
  int batch_ = 0;
  int64_t first_round_ = 0;
  absl::flat_hash_map<int, size_t> open_;
  // The manifest for each taker, by rank.
  std::map<int, proto::Manifest> manifests_;
};

// Parses the manifest in `letter`. Adds the parcels that this rank gets from `server`, and sizes
// the requests for plain values.
absl::Status ReadManifest(int rank, int server, std::string& letter,
                          std::span<ReadRequest> requests, std::vector<Parcel>& parcels) {
  proto::Manifest manifest;
  SK_RETURN_IF_ERROR(DecodePayload(letter, manifest));
  for (int i = 0; i < manifest.sizes_size(); ++i)
    requests[manifest.sized_requests(i)].WantBytes(manifest.sizes(i));
  absl::flat_hash_map<std::pair<int64_t, int>, size_t> known;
  for (int i = 0; i < manifest.rounds_size(); ++i) {
    const int64_t round = manifest.rounds(i);
    const int taker = manifest.broadcasts(i) ? kEveryone : rank;
    const auto [found, added] = known.try_emplace({round, taker}, parcels.size());
    if (added) parcels.push_back({round, server, taker});
    const Range elements{manifest.starts(i), manifest.stops(i)};
    const int request = manifest.requests(i);
    parcels[found->second].items.push_back(
        {{.elements = elements}, request, elements.size() * SizeOf(requests[request].dtype)});
  }
  return absl::OkStatus();
}

// Returns the number of the step in which a parcel travels. `largest` is the size of the largest
// parcel of that round in the whole job.
//
// Within a round the broadcasts come first, by root; then the sends, by how far round the ring of
// ranks they go; and last a rank's copies to itself. A step covers as many roots or distances as
// parcels of size `largest` fit in a buffer.
int64_t StepOf(const Parcel& parcel, int ranks, int64_t largest) {
  const int64_t width = kBufferSize / std::max<int64_t>(largest, 1);
  const int distance = (parcel.taker - parcel.server + ranks) % ranks;
  const int64_t place = parcel.taker == kEveryone ? parcel.server / width
                        : distance > 0            ? ranks + (distance - 1) / width
                                                  : 2 * ranks - 1;
  return parcel.round * 2 * ranks + place;
}

// Divides a parcel into messages: one for each large item, and one for all the small ones. The
// sender and the receiver both call this function, and so agree on the messages.
void AddMessages(Parcel& parcel, int rank, std::vector<Message>& messages) {
  Message blank{.outgoing = parcel.server == rank};
  blank.kind = parcel.taker == kEveryone ? Transfer::Kind::kBroadcast
               : blank.outgoing          ? Transfer::Kind::kSend
                                         : Transfer::Kind::kReceive;
  blank.peer = blank.kind == Transfer::Kind::kSend ? parcel.taker : parcel.server;
  Message bucket = blank;
  for (const Item& item : parcel.items) {
    Message& message = item.bytes >= kLargeItem ? messages.emplace_back(blank) : bucket;
    message.items.push_back(item);
    message.bytes += item.bytes;
  }
  if (bucket.bytes > 0) messages.push_back(std::move(bucket));
}

std::vector<Step> StepsOf(std::vector<Parcel>& parcels, int rank, int ranks,
                          const Numbers& largest) {
  std::ranges::stable_sort(parcels, {}, &Parcel::server);
  std::map<int64_t, Step> by_number;
  for (Parcel& parcel : parcels) {
    const int64_t number = StepOf(parcel, ranks, largest.at(parcel.round));
    Step& step = by_number[number];
    step.number = number;
    step.batch = std::max(step.batch, parcel.batch);
    if (parcel.server == parcel.taker) {
      step.own = std::move(parcel.items);
    } else {
      AddMessages(parcel, rank, step.messages);
    }
  }
  std::vector<Step> steps;
  steps.reserve(by_number.size());
  for (auto& [number, step] : by_number) steps.push_back(std::move(step));
  return steps;
}

}  // namespace

struct Scheduler::Impl {
  int rank;
  int ranks;
  std::span<ReadRequest> requests;
  Schedule schedule;
  Server server{rank, ranks, schedule.orders};
};

Scheduler::Scheduler(int rank, int ranks, std::span<ReadRequest> requests)
    : impl_(new Impl{rank, ranks, requests}) {}

Scheduler::~Scheduler() = default;

Letters Scheduler::Orders(const Routes& routes) const {
  Letters letters;
  proto::Order scratch;
  for (const auto& [server, route] : routes) {
    proto::Orders orders;
    orders.mutable_requests()->Add(route.begin(), route.end());
    for (const int request : route)
      orders.add_orders(EncodeOrder(impl_->requests[request], scratch));
    letters[server] = EncodePayload(orders);
  }
  return letters;
}

absl::StatusOr<Letters> Scheduler::Serve(Supply& supply, Letters orders) {
  SK_RETURN_IF_ERROR(impl_->server.TakeOrders(orders));
  SK_ASSIGN_OR_RETURN(const std::vector<Batch> batches, supply.Accept(impl_->schedule.orders));
  impl_->schedule.batches = static_cast<int>(batches.size());
  impl_->server.Divide(batches);
  return impl_->server.Manifests();
}

const Numbers& Scheduler::largest() const { return impl_->server.largest; }

absl::StatusOr<Schedule> Scheduler::Finish(Letters manifests, const Numbers& largest) {
  auto& [rank, ranks, requests, schedule, server] = *impl_;
  for (auto& [from, letter] : manifests) {
    SK_RETURN_IF_ERROR(ReadManifest(rank, from, letter, requests, server.parcels));
  }
  schedule.steps = StepsOf(server.parcels, rank, ranks, largest);
  return std::move(schedule);
}

absl::StatusOr<Schedule> Schedule::Make(Operation& operation, Supply& supply,
                                        std::span<ReadRequest> requests) {
  Scheduler scheduler(operation.rank(), operation.size(), requests);
  SK_ASSIGN_OR_RETURN(const Routes routes, supply.Route(operation, requests));
  SK_ASSIGN_OR_RETURN(Letters letters, operation.Deliver(scheduler.Orders(routes)));
  SK_ASSIGN_OR_RETURN(letters, operation.WorkWithResult(
                                   [&] { return scheduler.Serve(supply, std::move(letters)); }));
  SK_ASSIGN_OR_RETURN(letters, operation.Deliver(std::move(letters)));
  SK_ASSIGN_OR_RETURN(const Numbers largest, operation.Greatest(scheduler.largest()));
  return scheduler.Finish(std::move(letters), largest);
}

}  // namespace shardkeep
