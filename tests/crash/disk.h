// Disk models a file system that loses whatever was not synced. The linker wraps this program's
// system calls (see tests/CMakeLists.txt). They still reach the real file system, and Disk records
// them and works out what a power cut could have left. Used by Trial and by history_test.cc.
//
// The model promises no more than POSIX does. A file's sync keeps its bytes and not its name, a
// folder's sync keeps its names, and a rename within a folder is atomic. Any other change may be
// lost, whatever becomes of later ones, and a write may be torn at any sector.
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

// Puts the files of `image` under `root`, durably.
void WriteImage(const Image& image, const std::string& root);

// One recorded change or sync. Each file, folder and link has a number, its node, which stays the
// same when it is renamed.
struct DiskEvent {
  // "create", "mkdir", "rename", "link", "unlink", "write" or "sync".
  std::string call;
  // The path relative to the root. For a rename, the target's path.
  std::string path;
  // The node that the event changes or syncs: a file, or the folder that holds `names`.
  int node = 0;
  // The names that the event changes in a folder, each with the node that it leads to afterwards,
  // or -1 if the name is removed.
  std::vector<std::pair<std::string, int>> names;
  // For a write, the offset in the file and the bytes written.
  int64_t offset = 0;
  std::string bytes;
};

// Records what happens under `root`, an empty folder, for as long as the object lives. Only one
// Disk may exist at a time.
class Disk {
 public:
  explicit Disk(std::string root);
  Disk(const Disk&) = delete;
  Disk& operator=(const Disk&) = delete;
  ~Disk();

  // Returns the number of events so far. Thread-safe.
  size_t position() const;
  // Returns all events so far. Call only while no other thread is using the file system.
  const std::vector<DiskEvent>& events() const;

  // Given the position of a sync in events(), returns whether to treat that sync as never made.
  using Ignore = std::function<bool(size_t event)>;

  // Returns images that a power cut after `position` events could leave: with none of the unsynced
  // changes, with all, with each one alone, with all but each one, and with some seeded random
  // choices and torn writes.
  std::vector<Image> AfterPowerCut(size_t position, const Ignore& ignore = nullptr) const;

  // Returns one such image, in which each unsynced change is kept, lost or torn at random.
  Image AfterRandomPowerCut(size_t position, std::mt19937& random) const;
  // Returns the image that killing the process after `position` events leaves: no change is lost.
  Image AfterKill(size_t position) const;

  // LiveImage replays all events, and RealImage reads the real files. The two are equal unless a
  // system call has bypassed the recording.
  Image LiveImage() const { return AfterKill(position()); }
  Image RealImage() const;

 private:
  std::vector<size_t> Unsynced(size_t position, const Ignore& ignore) const;
};

}  // namespace shardkeep::testing
