// Tests which mounts of buckets are refused, given the lines that their tools leave in
// /proc/self/mountinfo.
#include "shardkeep/storage/stores/bucket_mount.h"

#include "support/checks.h"

namespace shardkeep::testing {
namespace {

constexpr char kMounts[] =
    "21 1 254:0 / / rw shared:1 - ext4 /dev/vda rw\n"
    "50 21 0:44 / /mnt/my\\040data rw - fuse.rclone store{3oTzM}:bucket/team rw,user_id=0\n"
    "51 21 0:45 /runs /gcs rw shared:7 - fuse.gcsfuse models rw\n"
    "52 21 0:46 / /all rw - fuse.gcsfuse gcsfuse rw\n"
    "53 21 0:47 / /s3 rw - fuse mountpoint-s3 rw\n"
    "54 53 0:48 / /s3/scratch rw - tmpfs tmpfs rw\n"
    "55 21 0:49 / /shared rw - fuse.glusterfs server:volume rw\n";

TEST_CASE("a mounted bucket is refused with the URL to use instead") {
  const auto write = [](const std::string& path) {
    return RefuseBucketMount(Need::kDurableWrites, path, kMounts);
  };
  CheckError(write("/mnt/my data/a"), Code::kUnimplemented, {"rclone", "'s3://bucket/team/a'"});
  CheckError(write("/gcs/a/b"), Code::kUnimplemented, {"gcsfuse", "'gs://models/runs/a/b'"});
  CheckError(write("/all/models/a"), Code::kUnimplemented, {"'gs://models/a'"});
  CheckError(write("/s3"), Code::kUnimplemented, {"mountpoint-s3", "'s3://BUCKET'"});
  for (const char* path : {"/home/a", "/gcs2/a", "/s3/scratch/a", "/shared/a"})
    RequireOk(write(path));

  CheckError(RefuseBucketMount(Need::kCurrentListings, "/gcs/a", kMounts), Code::kUnimplemented,
             {"cached listing"});
  RequireOk(RefuseBucketMount(Need::kCurrentListings, "/s3/a", kMounts));
}

}  // namespace
}  // namespace shardkeep::testing
