// A progress bar on standard error.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace shardkeep::cli {

// Draws only on a terminal, and clears its line when it is destroyed.
class ProgressBar {
 public:
  // One rank draws, taking its own progress for that of each of `ranks`.
  ProgressBar(std::string label, bool draws, int ranks);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { Clear(); }

  void Show(int64_t done, int64_t total);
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
