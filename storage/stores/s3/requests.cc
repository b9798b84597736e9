#include "shardkeep/storage/stores/s3/requests.h"

#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/random_id.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/store_helpers.h"
#include "shardkeep/storage/stores/s3/aws.h"

namespace shardkeep::s3 {
namespace {

constexpr char kStampHeader[] = "x-amz-meta-shardkeep-stamp";
// The bytes that PeekObject fetches: enough for a ticket, a small index, and telling a file's
// format.
constexpr int64_t kPeekSize = 16 << 10;
// How often, and at what interval, AwaitLanding looks for the object of an upload that may just
// have been completed.
constexpr int kLandingPolls = 10;
constexpr std::chrono::milliseconds kLandingPause(200);

std::string Bytes(Range range) { return absl::StrCat(range.start, "-", range.stop - 1); }

absl::Status WrongBytes() {
  return absl::UnavailableError("the answer does not have the bytes that were asked for");
}

// Returns the size of the whole object. Returns an error unless the answer has exactly the bytes of
// `wanted` that lie within the object.
absl::StatusOr<int64_t> SizeBehind(Answer& answer, Range wanted) {
  const auto received = static_cast<int64_t>(answer.body_size);
  if (answer.status == 200) {
    const bool whole =
        wanted.start == 0 && received <= wanted.stop && !answer.headers["etag"].empty();
    return whole ? absl::StatusOr<int64_t>(received) : WrongBytes();
  }
  const std::string& range = answer.headers["content-range"];
  const std::string start =
      absl::StrCat("bytes ", Bytes({wanted.start, wanted.start + received}), "/");
  int64_t size = 0;
  if (!range.starts_with(start) || !absl::SimpleAtoi(range.substr(start.size()), &size) ||
      wanted.start + received != std::min(wanted.stop, size)) {
    return WrongBytes();
  }
  return size;
}

absl::Status HasTag(Answer& answer) {
  return answer.headers["etag"].empty() ? absl::UnavailableError("the answer has no ETag")
                                        : absl::OkStatus();
}

std::string PrefixOf(const std::string& folder) {
  return KeyOf(folder).empty() ? "" : KeyOf(folder) + "/";
}

// Calls `take` with the key of each item of each page, for as long as it returns true. `markers`
// are the parameters that lead to the next page, with the fields that give them.
absl::Status ForEachListed(Client& client, Request request, const std::string& root,
                           const Fields& markers,
                           absl::FunctionRef<bool(const std::string&, const Xml&)> take) {
  request.query["encoding-type"] = "url";
  while (true) {
    SK_ASSIGN_OR_RETURN(const Xml page, client.CallForXml(request, root));
    const auto decode = [&](const std::string& key) -> absl::StatusOr<std::string> {
      return page["EncodingType"] == "url" ? DecodeKey(key) : key;
    };
    for (const Xml& item : page.items) {
      SK_ASSIGN_OR_RETURN(const std::string key, decode(item["Key"] + item["Prefix"]));
      if (!take(key, item)) return absl::OkStatus();
    }
    if (page["IsTruncated"] != "true") return absl::OkStatus();
    const Fields before = request.query;
    for (const auto& [parameter, field] : markers) {
      SK_ASSIGN_OR_RETURN(request.query[parameter],
                          parameter == "key-marker" ? decode(page[field]) : page[field]);
    }
    if (request.query == before) {
      return absl::UnavailableError("a listing of " + Quoted(request.url) + " does not advance");
    }
  }
}

Fields PartOf(const Upload& upload, int64_t part) {
  return {{"uploadId", upload.id}, {"partNumber", absl::StrCat(part + 1)}};
}

}  // namespace

// The request is a GET, because the answer to a HEAD cannot say why it fails.
absl::StatusOr<ObjectStore::Object> PeekObject(Client& client, const std::string& url) {
  if (KeyOf(url).empty()) return absl::NotFoundError(Quoted(url) + " is a bucket, not an object");
  ObjectStore::Object object;
  const auto take = [&](Answer& answer) -> absl::Status {
    SK_ASSIGN_OR_RETURN(const int64_t size, SizeBehind(answer, {0, kPeekSize}));
    object = {size, answer.headers["etag"], std::move(answer.body), answer.headers[kStampHeader]};
    return absl::OkStatus();
  };
  const Request request{"GetObject", "GET", url, {}, {{"Range", "bytes=" + Bytes({0, kPeekSize})}}};
  absl::Status status = client.Call(request, take).status();
  if (absl::IsNotFound(status)) return Absent(url);
  // OutOfRange means that the object is empty.
  if (!status.ok() && !absl::IsOutOfRange(status)) return status;
  return object;
}

absl::Status ReadObject(Client& client, const std::string& url, const std::string& version,
                        int64_t offset, std::span<std::byte> out) {
  const Range wanted{offset, offset + std::ssize(out)};
  Request request{"GetObject", "GET", url, {}, {{"Range", "bytes=" + Bytes(wanted)}}, {}, out};
  if (!version.empty()) request.headers["If-Match"] = version;
  const auto check = [&](Answer& answer) {
    return answer.body_size == out.size() ? SizeBehind(answer, wanted).status() : WrongBytes();
  };
  absl::Status status = client.Call(request, check).status();
  const bool replaced = absl::IsFailedPrecondition(status) || absl::IsOutOfRange(status);
  return replaced ? absl::NotFoundError(status.message()) : status;
}

absl::Status PutObject(Client& client, const std::string& url, std::span<const std::byte> data) {
  return client.Call({"PutObject", "PUT", url, {}, {}, data}, HasTag).status();
}

absl::Status DeleteObject(Client& client, const std::string& url) {
  // A DELETE without a key would be the request to delete the bucket.
  if (KeyOf(url).empty()) return absl::InvalidArgumentError(Quoted(url) + " is a bucket");
  return IgnoreAbsence(client.Call({"DeleteObject", "DELETE", url}).status());
}

absl::StatusOr<std::vector<std::string>> ListNames(Client& client, const std::string& folder,
                                                   bool just_one) {
  const std::string prefix = PrefixOf(folder);
  Request request{"ListObjectsV2",
                  "GET",
                  "s3://" + BucketOf(folder),
                  {{"list-type", "2"}, {"prefix", prefix}, {"delimiter", "/"}}};
  if (just_one) request.query["max-keys"] = "1";
  // A bucket is a folder, even if it is empty.
  std::vector<std::string> names(prefix.empty() ? 1 : 0);
  const auto take = [&](const std::string& key, const Xml& /*item*/) {
    if (!key.starts_with(prefix)) return true;
    names.push_back(key.substr(prefix.size(), key.find('/', prefix.size()) - prefix.size()));
    return !just_one;
  };
  SK_RETURN_IF_ERROR(ForEachListed(client, std::move(request), "ListBucketResult",
                                   {{"continuation-token", "NextContinuationToken"}}, take));
  return names;
}

absl::StatusOr<Upload> BeginUpload(Client& client, const std::string& url) {
  const std::string stamp = IdText(RandomId());
  const Request request{
      "CreateMultipartUpload", "POST", url, {{"uploads", ""}}, {{kStampHeader, stamp}}};
  SK_ASSIGN_OR_RETURN(const Xml result,
                      client.CallForXml(request, "InitiateMultipartUploadResult"));
  if (result["UploadId"].empty())
    return absl::UnavailableError("no upload began for " + Quoted(url));
  return Upload{url, result["UploadId"], stamp};
}

absl::StatusOr<std::string> UploadPart(Client& client, const Upload& upload, int64_t part,
                                       std::span<const std::byte> data) {
  const Request request{"UploadPart", "PUT", upload.url, PartOf(upload, part), {}, data};
  SK_ASSIGN_OR_RETURN(Answer answer, client.Call(request, HasTag));
  return answer.headers["etag"];
}

absl::StatusOr<std::string> CopyPart(Client& client, const Upload& upload, int64_t part,
                                     const std::string& url, const ObjectStore::Object& source,
                                     int64_t part_size) {
  if (source.size == std::ssize(source.start)) {
    return ResendPart(client, upload, part, url, source, part_size);
  }
  Fields headers;
  headers["x-amz-copy-source"] = EncodePath("/" + BucketOf(url) + "/" + KeyOf(url));
  // S3 refuses any range of a small source.
  if (source.size > part_size) {
    const Range bytes{part * part_size, std::min((part + 1) * part_size, source.size)};
    headers["x-amz-copy-source-range"] = "bytes=" + Bytes(bytes);
  }
  const Request request{"UploadPartCopy", "PUT", upload.url, PartOf(upload, part),
                        std::move(headers)};
  SK_ASSIGN_OR_RETURN(const Xml result, client.CallForXml(request, "CopyPartResult"));
  return result["ETag"];
}

absl::StatusOr<std::string> ResendPart(Client& client, const Upload& upload, int64_t part,
                                       const std::string& url, const ObjectStore::Object& source,
                                       int64_t part_size) {
  if (source.size == std::ssize(source.start)) {
    return UploadPart(client, upload, part, AsBytes(source.start));
  }
  const int64_t offset = part * part_size;
  std::string bytes(std::min(part_size, source.size - offset), '\0');
  SK_RETURN_IF_ERROR(ReadObject(client, url, source.version, offset, AsWritableBytes(bytes)));
  return UploadPart(client, upload, part, AsBytes(bytes));
}

absl::Status CompleteUpload(Client& client, const Upload& upload,
                            const std::vector<std::string>& tags, IfExists if_exists) {
  std::string parts = "<CompleteMultipartUpload>";
  for (size_t i = 0; i < tags.size(); ++i) {
    absl::StrAppend(&parts, "<Part><PartNumber>", i + 1, "</PartNumber><ETag>", tags[i],
                    "</ETag></Part>");
  }
  parts += "</CompleteMultipartUpload>";
  Request request{"CompleteMultipartUpload", "POST", upload.url,
                  {{"uploadId", upload.id}}, {},     AsBytes(parts)};
  const auto send = [&] {
    return client.CallForXml(request, "CompleteMultipartUploadResult").status();
  };
  if (if_exists == IfExists::kFail) request.headers["If-None-Match"] = "*";
  absl::Status status = send();
  if (absl::IsUnimplemented(status) && request.headers.erase("If-None-Match") > 0) status = send();
  // If an answer was lost, the next attempt has met the object that the first one made.
  if (status.ok()) return status;
  const absl::StatusOr<bool> landed =
      absl::IsNotFound(status) ? AwaitLanding(client, upload) : HasLanded(client, upload);
  if (landed.value_or(false)) return absl::OkStatus();
  // The upload may be gone because it was completed.
  if (!landed.ok() && absl::IsNotFound(status)) return landed.status();
  if (!absl::IsFailedPrecondition(status)) return status;
  // After a conflict, neither of the two writes need have succeeded.
  return PeekObject(client, upload.url).ok() ? absl::AlreadyExistsError(status.message())
                                             : LostToRival(std::string(status.message()));
}

absl::StatusOr<bool> HasLanded(Client& client, const Upload& upload) {
  const absl::StatusOr<ObjectStore::Object> object = PeekObject(client, upload.url);
  SK_RETURN_IF_ERROR(IgnoreAbsence(object.status()));
  return object.ok() && object->stamp == upload.stamp;
}

absl::StatusOr<bool> AwaitLanding(Client& client, const Upload& upload) {
  for (int polls = 0; polls < kLandingPolls; ++polls) {
    SK_ASSIGN_OR_RETURN(const bool landed, HasLanded(client, upload));
    if (landed) return true;
    std::this_thread::sleep_for(kLandingPause);
  }
  return false;
}

absl::Status AbortUpload(Client& client, const Upload& upload) {
  // Without an upload id and a key, this DELETE would remove an object or the bucket.
  if (upload.id.empty() || KeyOf(upload.url).empty()) return absl::NotFoundError("no such upload");
  return client.Call({"AbortMultipartUpload", "DELETE", upload.url, {{"uploadId", upload.id}}})
      .status();
}

absl::StatusOr<std::vector<Upload>> ListUploads(Client& client, const std::string& folder) {
  const std::string bucket = "s3://" + BucketOf(folder);
  const std::string prefix = PrefixOf(folder);
  Request request{"ListMultipartUploads", "GET", bucket, {{"uploads", ""}}};
  // MinIO matches the prefix against the whole key, so its uploads are listed in full and filtered
  // here.
  if (!client.is_minio()) request.query["prefix"] = prefix;
  std::vector<Upload> uploads;
  const auto take = [&](const std::string& key, const Xml& item) {
    if (key.starts_with(prefix)) uploads.push_back({bucket + "/" + key, item["UploadId"], ""});
    return true;
  };
  const Fields markers = {{"key-marker", "NextKeyMarker"},
                          {"upload-id-marker", "NextUploadIdMarker"}};
  SK_RETURN_IF_ERROR(
      ForEachListed(client, std::move(request), "ListMultipartUploadsResult", markers, take));
  return uploads;
}

}  // namespace shardkeep::s3
