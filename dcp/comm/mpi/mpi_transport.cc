#include "shardkeep/dcp/comm/mpi/mpi_transport.h"

#include <array>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"

namespace shardkeep {
namespace {

int Post(const Transfer& transfer, int tag, MPI_Comm comm, MPI_Request* request) {
  const auto& [kind, peer, bytes] = transfer;
  const int size = static_cast<int>(bytes.size());
  if (kind == Transfer::Kind::kReceive) {
    return SK_MPI(MPI_Irecv)(bytes.data(), size, MPI_BYTE, peer, tag, comm, request);
  }
  if (kind == Transfer::Kind::kSend) {
    return SK_MPI(MPI_Isend)(bytes.data(), size, MPI_BYTE, peer, tag, comm, request);
  }
  return SK_MPI(MPI_Ibcast)(bytes.data(), size, MPI_BYTE, peer, comm, request);
}

}  // namespace

absl::Status CheckMpi(int code) {
  if (code == MPI_SUCCESS) return absl::OkStatus();
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  SK_MPI(MPI_Error_string)(code, text.data(), &length);
  return absl::UnavailableError(absl::StrCat("MPI failed: ", text.data()));
}

absl::Status MpiTransport::Start(std::vector<Transfer> group) {
  if (comm_ == MPI_COMM_NULL) {
    return absl::UnavailableError("MPI cannot move tensors any more, after an earlier failure");
  }
  Group& started = groups_.emplace_back(Group{std::move(group)});
  started.requests.assign(started.transfers.size(), MPI_REQUEST_NULL);
  for (size_t i = 0; i < started.transfers.size(); ++i) {
    SK_RETURN_IF_ERROR(CheckMpi(Post(started.transfers[i], tag_, comm_, &started.requests[i])));
  }
  return absl::OkStatus();
}

absl::StatusOr<int> MpiTransport::Poll() {
  int finished = 0;
  for (; !groups_.empty(); groups_.pop_front(), ++finished) {
    std::vector<MPI_Request>& requests = groups_.front().requests;
    int done = 0;
    SK_RETURN_IF_ERROR(CheckMpi(SK_MPI(MPI_Testall)(static_cast<int>(requests.size()),
                                                    requests.data(), &done, MPI_STATUSES_IGNORE)));
    if (done == 0) break;
  }
  return finished;
}

// MPI can cancel a receive that has not been matched, and nothing else.
bool MpiTransport::Abort() {
  comm_ = MPI_COMM_NULL;
  bool settled = true;
  for (Group& group : std::exchange(groups_, {})) {
    for (size_t i = 0; i < group.requests.size(); ++i) {
      MPI_Request& request = group.requests[i];
      if (request == MPI_REQUEST_NULL) continue;
      if (group.transfers[i].kind == Transfer::Kind::kReceive) SK_MPI(MPI_Cancel)(&request);
      int done = 0;
      SK_MPI(MPI_Test)(&request, &done, MPI_STATUS_IGNORE);
      settled &= done != 0;
    }
  }
  return settled;
}

}  // namespace shardkeep
