#include "shardkeep/cli/progress_bar.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <utility>

#include "absl/strings/str_format.h"
#include "shardkeep/base/text.h"

namespace shardkeep::cli {
namespace {

constexpr int kWidth = 24;
constexpr std::chrono::milliseconds kRedraw(100);
constexpr char kClearLine[] = "\r\033[K";

}  // namespace

ProgressBar::ProgressBar(std::string label, bool draws, int ranks)
    : label_(std::move(label)), draws_(draws && ::isatty(STDERR_FILENO) != 0), ranks_(ranks) {}

void ProgressBar::Show(int64_t done, int64_t total) {
  const Clock::time_point now = Clock::now();
  if (!draws_ || (visible_ && now - drawn_ < kRedraw)) return;
  drawn_ = now;
  visible_ = true;
  const double fraction = std::min(1.0, static_cast<double>(done) / static_cast<double>(total));
  const double seconds = std::max(1e-3, std::chrono::duration<double>(now - start_).count());
  std::string bar;
  for (int i = 0; i < kWidth; ++i) bar += i < fraction * kWidth ? "█" : "░";
  std::cerr << absl::StrFormat(
      "%s%s %s %3.0f%%  %s  %s/s", kClearLine, label_, bar, 100 * fraction,
      HumanBytes(done * ranks_),
      HumanBytes(static_cast<int64_t>(static_cast<double>(done * ranks_) / seconds)));
}

void ProgressBar::Clear() {
  if (std::exchange(visible_, false)) std::cerr << kClearLine;
}

}  // namespace shardkeep::cli
