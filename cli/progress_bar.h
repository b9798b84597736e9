// A progress bar on standard error. cli/commands.cc shows one while a command reads data.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace shardkeep::cli {

// Draws only on a terminal, and clears its line when it is destroyed.
class ProgressBar {
 public:
  // Only one rank should have `draws` set. That rank knows only its own progress, so it multiplies
  // its bytes by `ranks` to estimate the job's.
  ProgressBar(std::string label, bool draws, int ranks);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { Clear(); }

  // Draws the bar for `done` of this rank's `total` bytes. A visible bar is redrawn at most every
  // 100 ms.
  void Show(int64_t done, int64_t total);
  // Erases the bar, so that other text can be printed. The next Show draws it again.
  void Clear();

 private:
  using Clock = std::chrono::steady_clock;

  std::string label_;
  bool draws_;
  int ranks_;
  bool visible_ = false;
  Clock::time_point start_ = Clock::now();
  Clock::time_point drawn_;
};

}  // namespace shardkeep::cli
