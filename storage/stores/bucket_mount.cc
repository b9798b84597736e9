#include "shardkeep/storage/stores/bucket_mount.h"

#include <algorithm>
#include <fstream>
#include <sstream>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "shardkeep/base/text.h"

namespace shardkeep {
namespace {

struct Mount {
  std::string type;
  std::string source;
  // Where the path lies in the mounted file system: empty, or beginning with a slash.
  std::string inside;
};

std::string MountField(absl::string_view field) {
  return absl::StrReplaceAll(field,
                             {{"\\040", " "}, {"\\011", "\t"}, {"\\012", "\n"}, {"\\134", "\\"}});
}

// Returns the mount that `path` is on. A line of mountinfo has the mount's root and its mount point
// as fields 3 and 4, counted from 0, and the type and the source after a lone dash. Of the mounts
// at one point, the last hides the others.
Mount MountOf(const std::string& path, const std::string& mounts) {
  Mount found;
  size_t longest = 0;
  for (const absl::string_view line : absl::StrSplit(mounts, '\n')) {
    const std::vector<absl::string_view> fields = absl::StrSplit(line, ' ');
    const auto dash = std::ranges::find(fields, "-");
    if (dash - fields.begin() < 5 || fields.end() - dash < 3) continue;
    const std::string point = MountField(absl::StripSuffix(fields[4], "/"));
    if (point.size() < longest || !(path + "/").starts_with(point + "/")) continue;
    longest = point.size();
    found = {std::string(dash[1]), MountField(dash[2]),
             MountField(absl::StripSuffix(fields[3], "/")) + path.substr(point.size())};
  }
  return found;
}

}  // namespace

absl::Status RefuseBucketMount(Need need, const std::string& path, const std::string& mounts) {
  const auto [type, source, inside] = MountOf(path, mounts);
  std::string tool;
  std::string url;
  const char* condition = "";
  if (type == "fuse.rclone") {
    tool = "rclone";
    const std::string remote =
        std::string(absl::StripSuffix(source.substr(source.rfind(':') + 1), "/")) + inside;
    url = absl::StrCat("s3://", std::string(absl::StripPrefix(remote, "/")));
    condition = " if the remote is S3, or else the remote's fsspec URL";
  } else if (type == "fuse.gcsfuse") {
    tool = "gcsfuse";
    // A mount of all buckets has each as a folder.
    url = source == "gcsfuse" ? "gs:/" + inside : "gs://" + source + inside;
    condition = " (with any --only-dir after the bucket)";
  } else if (source == "mountpoint-s3" && need == Need::kDurableWrites) {
    tool = source;
    url = "s3://BUCKET" + inside;
  } else {
    return absl::OkStatus();
  }
  return absl::UnimplementedError(absl::StrCat(
      Quoted(path), " is in a bucket that ", tool, " has mounted, where ",
      need == Need::kDurableWrites ? "a save cannot be made atomic and durable"
                                   : "a cached listing may hide the newest checkpoint of a run",
      ". Give the URL instead: ", Quoted(url), condition));
}

absl::Status RefuseBucketMount(Need need, const std::string& path) {
  std::ostringstream mounts;
  mounts << std::ifstream("/proc/self/mountinfo").rdbuf();
  return RefuseBucketMount(need, path, mounts.str());
}

}  // namespace shardkeep
