// The MakeS3Store of a build without the AWS runtime, which always fails. The build compiles this
// file in place of the rest of this folder, so that Location and other callers still link.
#include "shardkeep/storage/s3_store.h"

namespace shardkeep {

absl::StatusOr<std::shared_ptr<Store>> MakeS3Store(const S3Options& /*options*/) {
  return absl::UnimplementedError(
      "this build of Shardkeep has no S3 client. Build it with aws-c-s3 or, in Python, install "
      "s3fs and give the URL alone");
}

}  // namespace shardkeep
