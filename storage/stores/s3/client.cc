#include "shardkeep/storage/stores/s3/client.h"

#include <unistd.h>

#include <algorithm>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "shardkeep/base/random_id.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/stores/s3/aws.h"

namespace shardkeep::s3 {
namespace {

using Clock = std::chrono::steady_clock;
using Code = absl::StatusCode;
using std::chrono::milliseconds;

constexpr size_t kSchemeSize = std::string_view("s3://").size();
constexpr milliseconds kFirstPause(50);
constexpr milliseconds kLongestPause(10'000);
constexpr milliseconds kShortPatience(2'000);

bool IsOneOf(const std::string& code, std::initializer_list<const char*> codes) {
  return std::ranges::count(codes, code) > 0;
}

bool IsPassing(int status, const std::string& code) {
  return status == 408 || status == 429 || (status >= 500 && status <= 504 && status != 501) ||
         IsOneOf(code, {"InternalError", "SlowDown", "ServiceUnavailable", "RequestTimeout",
                        "OperationAborted", "IncompleteBody"});
}

bool RefusesToken(const std::string& code) {
  return IsOneOf(code, {"ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired"});
}

// Returns the status code for an error answer, and the words to put before the store's own message.
std::pair<Code, std::string> Meaning(int status, const std::string& code,
                                     const std::string& bucket) {
  // A 404 from something that is not S3 says nothing about the key.
  if (IsOneOf(code, {"NoSuchKey", "NoSuchUpload"})) return {Code::kNotFound, "it does not exist"};
  if (code == "NoSuchBucket") {
    return {Code::kInvalidArgument, "the bucket " + Quoted(bucket) + " does not exist"};
  }
  if (code == "InvalidAccessKeyId") return {Code::kPermissionDenied, "the access key is unknown"};
  if (code == "SignatureDoesNotMatch") return {Code::kPermissionDenied, "the secret key is wrong"};
  if (RefusesToken(code)) {
    return {Code::kPermissionDenied, "the session token is invalid or has expired"};
  }
  if (status == 507 ||
      IsOneOf(code, {"EntityTooLarge", "QuotaExceeded", "XMinioAdminBucketQuotaExceeded"})) {
    return {Code::kResourceExhausted, "there is no room"};
  }
  if (status == 401 || status == 403) return {Code::kPermissionDenied, "access is denied"};
  if (status == 412 || IsOneOf(code, {"PreconditionFailed", "ConditionalRequestConflict"})) {
    return {Code::kFailedPrecondition, "another job has written there"};
  }
  if (status == 416) return {Code::kOutOfRange, "it is too short"};
  if (status == 501 || code == "NotImplemented") {
    return {Code::kUnimplemented, "the store does not support this"};
  }
  if (IsOneOf(code, {"InvalidBucketName", "KeyTooLongError", "XMinioInvalidObjectName"})) {
    return {Code::kInvalidArgument, "the name is invalid"};
  }
  return {Code::kUnavailable, "the request failed"};
}

// Returns whether an answer demands a Content-MD5 header. Amazon's code for that is the general
// InvalidRequest, so only the message tells.
bool AsksForMd5(const Answer& answer) {
  return answer.status == 400 &&
         absl::AsciiStrToLower(answer.body).find("content-md5") != std::string::npos;
}

// Returns whether `bucket` can be a part of the host's name. A certificate for *.host does not
// cover a name with dots.
bool FitsInHost(const std::string& bucket) {
  return std::ranges::all_of(
      bucket, [](char c) { return absl::ascii_islower(c) || absl::ascii_isdigit(c) || c == '-'; });
}

}  // namespace

std::string BucketOf(const std::string& url) {
  return url.substr(kSchemeSize, url.find('/', kSchemeSize) - kSchemeSize);
}

std::string KeyOf(const std::string& url) {
  const size_t slash = url.find('/', kSchemeSize);
  return slash == std::string::npos ? "" : url.substr(slash + 1);
}

// After a fork, the parent process's transport can be neither used nor destroyed, so it is leaked.
Client::~Client() {
  if (owner_ != ::getpid()) std::ignore = transport_.release();
}

absl::StatusOr<Transport*> Client::Connect() {
  const std::scoped_lock lock(mutex_);
  if (owner_ != ::getpid()) {
    std::ignore = transport_.release();
    SK_ASSIGN_OR_RETURN(transport_, Transport::Make(settings_));
    owner_ = ::getpid();
  }
  return transport_.get();
}

std::string Client::RegionOf(const std::string& bucket) {
  const std::scoped_lock lock(mutex_);
  return regions_.try_emplace(bucket, settings_.region).first->second;
}

std::pair<std::string, std::string> Client::Address(const Request& request,
                                                    const std::string& region) const {
  std::string origin = settings_.endpoint;
  if (origin.empty()) {
    origin = absl::StrCat("https://s3.", region, ".amazonaws.com",
                          region.starts_with("cn-") ? ".cn" : "");
  }
  const std::string bucket = BucketOf(request.url);
  std::string target = "/" + EncodePath(KeyOf(request.url));
  if (settings_.bucket_in_host && FitsInHost(bucket)) {
    origin.insert(origin.find("://") + 3, bucket + ".");
  } else {
    target = "/" + EncodePath(bucket) + (target == "/" ? "" : target);
  }
  const char* separator = "?";
  for (const auto& [name, value] : request.query) {
    absl::StrAppend(&target, std::exchange(separator, "&"), name, "=", EncodeParameter(value));
  }
  return {origin, target};
}

bool Client::FollowRedirect(const std::string& bucket, const std::string& region, Answer& answer) {
  if (answer.status != 301 && answer.status != 307 && answer.status != 400) return false;
  std::string right = answer.headers["x-amz-bucket-region"];
  if (right.empty()) right = ParseXml(answer.body).value_or(Xml())["Region"];
  if (right == region || !IsRegion(right)) return false;
  const std::scoped_lock lock(mutex_);
  regions_[bucket] = right;
  return true;
}

bool Client::WantsMd5(const std::string& bucket, bool asks_now) {
  const std::scoped_lock lock(mutex_);
  if (asks_now) want_md5_.insert(bucket);
  return want_md5_.contains(bucket);
}

Client::Outcome Client::Judge(const Request& request, const std::string& origin, Answer& answer,
                              const Check& check) const {
  if (answer.fault == Fault::kNoCredentials) {
    return {NoCredentials(settings_, answer.cause), answer.fault};
  }
  if (answer.fault == Fault::kUnreachable) {
    return {absl::UnavailableError(absl::StrCat("cannot connect to ", origin, ": ", answer.cause)),
            answer.fault};
  }
  if (answer.fault == Fault::kCutOff && health_ != Health::kWorking) {
    const char* hint = origin.starts_with("https") ? "TLS" : "plain HTTP";
    return {absl::UnavailableError(
                absl::StrCat(answer.cause, ". Does ", origin, " serve S3 over ", hint, "?")),
            answer.fault};
  }
  if (answer.fault != Fault::kNone) return {absl::UnavailableError(answer.cause), answer.fault};

  // Only the bytes of an object may look like an error without being one.
  const bool good_status = answer.status / 100 == 2;
  const bool is_data = good_status && request.operation == "GetObject";
  const bool may_be_error = !is_data && answer.body.find("<Error") != std::string::npos;
  const Xml error = may_be_error ? ParseXml(answer.body).value_or(Xml()) : Xml();
  if (good_status && error.name != "Error") {
    absl::Status checked = check ? check(answer) : absl::OkStatus();
    const Fault fault = checked.ok() ? Fault::kNone : Fault::kTransient;
    return {std::move(checked), fault};
  }
  if (error.name.empty() && answer.body.starts_with("<?xml")) {
    return {absl::UnavailableError(
                absl::StrCat("the answer with status ", answer.status, " is cut short")),
            Fault::kTransient};
  }
  // Only the code and the message are shown. The rest of the document repeats the request, with its
  // credentials.
  std::string words = absl::StrCat(answer.status, " ", error["Code"], ": ", error["Message"]);
  if (error.name != "Error") words = absl::StrCat("HTTP status ", answer.status, " from ", origin);
  for (const std::string* secret : {&settings_.secret_key, &settings_.session_token}) {
    if (!secret->empty()) absl::StrReplaceAll({{*secret, "..."}}, &words);
  }
  const auto [code, meaning] = Meaning(answer.status, error["Code"], BucketOf(request.url));
  Fault fault = IsPassing(answer.status, error["Code"]) ? Fault::kTransient : Fault::kNone;
  if (RefusesToken(error["Code"]) && settings_.identity != Identity::kKeys) {
    fault = Fault::kStaleToken;
  }
  return {absl::Status(code, absl::StrCat(meaning, " (", Shortened(Printable(words), 300), ")")),
          fault};
}

absl::StatusOr<Answer> Client::Call(Request request, const Check& check) {
  SK_ASSIGN_OR_RETURN(Transport* const transport, Connect());
  const std::string bucket = BucketOf(request.url);
  const Clock::time_point start = Clock::now();
  milliseconds pause = kFirstPause;
  bool redirected = false;
  bool lacks_md5 = request.operation == "PutObject" || request.operation == "UploadPart";
  for (int64_t attempt = 1;; ++attempt) {
    // MD5 is slower than a network, so a first attempt goes without it unless the bucket has asked.
    // A later one has it, because a store that refuses a large body may just hang up.
    if (lacks_md5 && (attempt > 1 || WantsMd5(bucket, false))) {
      lacks_md5 = false;
      if (std::string md5 = ContentMd5(request.body); !md5.empty()) {
        request.headers["Content-MD5"] = std::move(md5);
      }
    }
    const std::string region = RegionOf(bucket);
    const auto [origin, target] = Address(request, region);
    Answer answer = transport->Send(request, origin, target, region);
    if (!redirected && FollowRedirect(bucket, region, answer)) {
      redirected = true;
      --attempt;
      continue;
    }
    if (lacks_md5 && AsksForMd5(answer)) {
      WantsMd5(bucket, true);
      --attempt;
      continue;
    }
    if (answer.headers["server"].starts_with("MinIO")) is_minio_ = true;
    const auto [status, fault] = Judge(request, origin, answer, check);
    if (fault == Fault::kNone) health_ = Health::kWorking;
    if (status.ok()) return answer;
    if (fault == Fault::kStaleToken) transport->ForgetCredentials(settings_);

    // A store that has worked gets the full retry timeout, until one request has used it up. That
    // covers failures of credentials too, since they expire and are renewed.
    const Health health = health_;
    const bool hopeful =
        health == Health::kWorking || (health == Health::kUntried && fault == Fault::kTransient);
    const milliseconds patience =
        hopeful ? settings_.retry_timeout : std::min(settings_.retry_timeout, kShortPatience);
    const auto left = patience - std::chrono::duration_cast<milliseconds>(Clock::now() - start);
    const bool final = fault == Fault::kNone || fault == Fault::kPermanent;
    if (final || left.count() <= 0 || attempt == settings_.most_attempts) {
      if (!final) health_ = Health::kFailing;
      return Within(
          absl::StrCat(request.operation, " of ", Quoted(request.url),
                       final || attempt == 1 ? "" : absl::StrCat(", tried ", attempt, " times")),
          status);
    }
    // The wait is random, so that the ranks do not all come back at once.
    const milliseconds wait = pause / 2 + milliseconds(RandomId() % (pause.count() / 2));
    std::this_thread::sleep_for(std::min(wait, left));
    pause = std::min(2 * pause, kLongestPause);
  }
}

absl::StatusOr<Xml> Client::CallForXml(const Request& request, const std::string& root) {
  Xml document;
  const auto parse = [&](Answer& answer) -> absl::Status {
    SK_ASSIGN_OR_RETURN(document, ParseXml(answer.body));
    if (document.name == root) return absl::OkStatus();
    return absl::UnavailableError(
        absl::StrCat("the answer is ", Shortened(Quoted(document.name), 60), ", not ", root));
  };
  SK_RETURN_IF_ERROR(Call(request, parse).status());
  return document;
}

}  // namespace shardkeep::s3
