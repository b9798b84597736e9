#include "shardkeep/dcp/run/signals.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "shardkeep/dcp/checkpointer.h"

namespace shardkeep {
namespace {

// The state of one signal: how often it has arrived, the process that catches it, how many catchers
// it has, and the handler to restore.
struct Slot {
  std::atomic<uint64_t> count = 0;
  std::atomic<pid_t> process = 0;
  int catchers = 0;
  struct sigaction before{};
};

constinit std::array<Slot, NSIG> slots;
constinit std::mutex slots_mutex;

void NoteSignal(int signal) {
  ++slots[signal].count;
  // A forked worker inherits the handler, and must still end when it is told to.
  if (slots[signal].process != ::getpid() && (signal == SIGTERM || signal == SIGINT)) {
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }
}

// Returns whether `signal` is a valid number and reports no fault. Returning from the handler of a
// fault, such as SIGSEGV, would only repeat the fault.
bool IsCatchable(int signal) {
  return signal > 0 && signal < NSIG && signal != SIGSEGV && signal != SIGBUS && signal != SIGFPE &&
         signal != SIGILL;
}

}  // namespace

int PreemptionSignal() { return std::getenv("TORCHELASTIC_RUN_ID") != nullptr ? SIGTERM : SIGUSR1; }

absl::StatusOr<std::unique_ptr<SignalCatcher>> SignalCatcher::Make(
    const std::vector<int>& signals) {
  std::unique_ptr<SignalCatcher> catcher(new SignalCatcher);
  const std::scoped_lock lock(slots_mutex);
  for (const int signal : signals) {
    absl::Status refusal =
        absl::InvalidArgumentError(absl::StrCat("signal ", signal, " cannot be caught"));
    if (!IsCatchable(signal)) return refusal;
    Slot& slot = slots[signal];
    slot.process = ::getpid();
    catcher->seen_ += slot.count;
    struct sigaction action{};
    action.sa_handler = NoteSignal;
    action.sa_flags = SA_RESTART;
    if (slot.catchers == 0 && ::sigaction(signal, &action, &slot.before) != 0) return refusal;
    ++slot.catchers;
    catcher->signals_.push_back(signal);
  }
  return catcher;
}

SignalCatcher::~SignalCatcher() {
  const std::scoped_lock lock(slots_mutex);
  for (const int signal : signals_) {
    if (--slots[signal].catchers == 0) ::sigaction(signal, &slots[signal].before, nullptr);
  }
}

bool SignalCatcher::Take() {
  uint64_t count = 0;
  for (const int signal : signals_) count += slots[signal].count;
  return std::exchange(seen_, count) != count;
}

}  // namespace shardkeep
