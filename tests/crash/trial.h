// One run of a story on a recording disk, and the check of what power cuts could make of it.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>

#include "crash/disk.h"
#include "shardkeep/storage/posix_store.h"
#include "support/job.h"

namespace shardkeep::testing {

// Under the disk's root.
inline constexpr char kPath[] = "a/b/c";

class Trial {
 public:
  // That system call, counted from Begin, fails.
  explicit Trial(int chosen_call) : chosen_call_(chosen_call) {}

  // What comes before this is not at stake, and meets no failure.
  void Begin();
  // The chosen call does not fail, but waits for another job to save this version in the run.
  void BeginWithRival(int64_t version);

  // For the failures that are part of a story.
  std::function<int(std::string_view call, const std::string& path)> also_fail;

  // These save a Version. In a run it is the step too.
  absl::Status Save(int64_t version, bool background = false);
  absl::Status SaveInRun(int64_t version);
  absl::Status Export(int64_t version, Format format);
  absl::Status Pin(int64_t version);

  const Location& path() const { return path_; }
  const Disk& disk() const { return disk_; }
  bool met_chosen_call() const { return calls_ >= chosen_call_; }

  // The first thing that a power cut makes go wrong. Cuts before the chosen call are another
  // trial's.
  absl::Status CutEverywhere(const Disk::Ignore& ignore = nullptr);

  int images = 0;

 private:
  static constexpr int kRanks = 2;

  int Intercept(std::string_view call, const std::string& file);
  void Promise(int64_t version);
  absl::Status SaveInRun(int64_t version, const Location& root,
                         const std::shared_ptr<Communicator>& comm);
  // What the next job finds. It must get at least the `oldest` version, and leave no litter.
  absl::Status Recover(const Image& image, int64_t oldest, bool pinned) const;
  absl::Status RecoverRun(const Location& path, int64_t newest, bool pinned) const;
  absl::Status RecoverExport(const Location& path, Format format) const;

  TempFolder folder_;
  std::string root_ = std::filesystem::canonical(folder_ / "");
  Disk disk_{root_};
  Location path_{MakePosixStore({.intercept = std::bind_front(&Trial::Intercept, this)}),
                 root_ + "/" + kPath};
  Job job_{kRanks};
  const int chosen_call_;
  bool counting_ = false;
  std::atomic<int> calls_ = 0;
  std::atomic<size_t> chosen_at_ = 0;
  size_t start_ = 0;
  bool is_run_ = false;
  std::optional<Format> exported_as_;
  std::optional<int64_t> rival_version_;
  absl::Status rival_outcome_;
  // From which position on success had been reported, and for which version.
  std::mutex promises_mutex_;
  std::vector<std::pair<size_t, int64_t>> promised_;
  size_t pinned_from_ = SIZE_MAX;
};

}  // namespace shardkeep::testing
