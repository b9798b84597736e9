// A file system that loses whatever was not synced. The linker puts it under the system calls of
// this program, which still reach the real one; it works out what a power cut could have left.
//
// It promises no more than POSIX does. A file's sync keeps its bytes and not its name, a folder's
// sync keeps its names, and a rename within a folder is atomic. Any other change may be lost,
// whatever becomes of later ones, and a write may be torn at any sector.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <vector>

namespace shardkeep::testing {

// The contents of the regular files, by their paths under the root.
using Image = std::map<std::string, std::string>;

struct DiskEvent {
  // "create", "mkdir", "rename", "link", "unlink", "write" or "sync".
  std::string call;
  // Under the root. For a rename, the new one.
  std::string path;
  // What it changes or syncs: a file, or a folder whose names these are.
  int node = 0;
  // The node that each name now has, or -1.
  std::vector<std::pair<std::string, int>> names;
  int64_t offset = 0;
  std::string bytes;
};

// Records what happens under `root`, an empty folder, for as long as it lives. One at a time.
class Disk {
 public:
  explicit Disk(std::string root);
  Disk(const Disk&) = delete;
  Disk& operator=(const Disk&) = delete;
  ~Disk();

  // The number of events so far. Thread-safe.
  size_t position() const;
  // For when all is quiet.
  const std::vector<DiskEvent>& events() const;

  // Says of an event that is a sync whether to treat it as never made.
  using Ignore = std::function<bool(size_t event)>;

  // What a power cut after so many events could leave: with none of the unsynced changes, with all,
  // with each one alone and all but each one, and with some seeded random choices and tears.
  std::vector<Image> AfterPowerCut(size_t position, const Ignore& ignore = nullptr) const;

  Image AfterRandomPowerCut(size_t position, std::mt19937& random) const;
  // With every change up to there.
  Image AfterKill(size_t position) const;

  // The two are equal unless a system call has got past this class.
  Image LiveImage() const { return AfterKill(position()); }
  Image RealImage() const;

 private:
  std::vector<size_t> Unsynced(size_t position, const Ignore& ignore) const;
};

}  // namespace shardkeep::testing
