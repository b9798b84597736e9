// A Trial runs one story (a few saves, exports or pins) on a recording Disk, fails one chosen
// system call, and then checks what power cuts could have left. Used by power_cut_test.cc.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>

#include "crash/disk.h"
#include "shardkeep/storage/posix_store.h"
#include "support/job.h"

namespace shardkeep::testing {

// The path at which trials save, relative to the Disk's root.
inline constexpr char kPath[] = "a/b/c";

class Trial {
 public:
  // `chosen_call` is the number of the system call that fails with EIO, counted from 1 at Begin.
  explicit Trial(int chosen_call) : chosen_call_(chosen_call) {}

  // Ends the story's setup. The calls before Begin are not counted, and meet no power cut.
  void Begin();
  // Like Begin, but the chosen call does not fail. It waits while another job saves `version` in
  // the run.
  void BeginWithRival(int64_t version);

  // If set, is asked before each system call, and returns an errno to fail the call with, or 0. For
  // the failures that are part of a story.
  std::function<int(std::string_view call, const std::string& path)> also_fail;

  // Whether SaveInRun adds Frozen() to the state.
  bool has_frozen = false;

  // Save, SaveInRun and Export write the state Version(version) of crash/versions.h to path(). In a
  // run, the version is also the step, which Pin takes.
  absl::Status Save(int64_t version, bool background = false);
  absl::Status SaveInRun(int64_t version);
  absl::Status Export(int64_t version, Format format);
  absl::Status Pin(int64_t version);

  const Location& path() const { return path_; }
  const Disk& disk() const { return disk_; }
  bool met_chosen_call() const { return calls_ >= chosen_call_; }

  // Cuts the power after each event in turn, and returns the first error that a later job finds in
  // the resulting images. Skips the cuts before the chosen call, which another trial covers.
  absl::Status CutEverywhere(const Disk::Ignore& ignore = nullptr);

  // How many distinct images CutEverywhere has checked.
  int images = 0;

 private:
  static constexpr int kRanks = 2;

  int Intercept(std::string_view call, const std::string& file);
  void Promise(int64_t version);
  absl::Status SaveInRun(int64_t version, const Location& root,
                         const std::shared_ptr<Communicator>& comm);
  // Plays the next job on `image`. That job must find version `oldest` or a later one, and must
  // leave no stray files.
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
  // `promised_` has, for each report of success, the disk's position at the time and the version.
  std::mutex promises_mutex_;
  std::vector<std::pair<size_t, int64_t>> promised_;
  size_t pinned_from_ = SIZE_MAX;
};

}  // namespace shardkeep::testing
