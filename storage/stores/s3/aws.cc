#include "shardkeep/storage/stores/s3/aws.h"

#include <aws/cal/hash.h>
#include <aws/common/uri.h>
#include <aws/io/channel_bootstrap.h>
#include <aws/io/event_loop.h>
#include <aws/io/host_resolver.h>
#include <aws/s3/s3.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <optional>
#include <thread>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/text.h"

namespace shardkeep::s3 {
namespace {

// The most event-loop threads of a process. Each can encrypt about a gigabyte a second, and a
// machine has many ranks.
constexpr unsigned kMostLoops = 8;
constexpr size_t kMostHosts = 16;

std::optional<std::string> Through(int (*append)(aws_byte_buf*, const aws_byte_cursor*),
                                   std::string_view text) {
  aws_byte_buf buffer{};
  aws_byte_buf_init(&buffer, Allocator(), text.size());
  const Owned<aws_byte_buf, aws_byte_buf_clean_up> owner(&buffer);
  const aws_byte_cursor cursor = Cursor(text);
  if (append(&buffer, &cursor) != AWS_OP_SUCCESS) return std::nullopt;
  return std::string(View(aws_byte_cursor_from_buf(&buffer)));
}

}  // namespace

aws_allocator* Allocator() {
  static aws_allocator* const allocator = [] {
    aws_s3_library_init(aws_default_allocator());
    return aws_default_allocator();
  }();
  return allocator;
}

absl::Status LastError(const std::string& action) {
  return absl::UnavailableError(
      absl::StrCat("cannot ", action, ": ", aws_error_str(aws_last_error())));
}

absl::StatusOr<Network> SharedNetwork() {
  static std::mutex mutex;
  static Network network;
  static pid_t owner = 0;
  const std::scoped_lock lock(mutex);
  if (owner == ::getpid()) return network;

  const unsigned count = std::clamp(std::thread::hardware_concurrency(), 1U, kMostLoops);
  const Owned<aws_event_loop_group, aws_event_loop_group_release> loops(
      aws_event_loop_group_new_default(Allocator(), count, nullptr));
  if (loops == nullptr) return LastError("start the threads for S3");
  const aws_host_resolver_default_options resolving{.max_entries = kMostHosts,
                                                    .el_group = loops.get()};
  const Owned<aws_host_resolver, aws_host_resolver_release> resolver(
      aws_host_resolver_new_default(Allocator(), &resolving));
  if (resolver == nullptr) return LastError("start the resolver for S3");
  // The bootstrap keeps the event loops and the resolver alive.
  const aws_client_bootstrap_options parts{.event_loop_group = loops.get(),
                                           .host_resolver = resolver.get()};
  network = {loops.get(), aws_client_bootstrap_new(Allocator(), &parts)};
  if (network.bootstrap == nullptr) return LastError("start the client for S3");
  owner = ::getpid();
  return network;
}

// Encoding fails only for want of memory, which ends the process first.
std::string EncodePath(std::string_view text) {
  return Through(aws_byte_buf_append_encoding_uri_path, text).value_or("");
}

std::string EncodeParameter(std::string_view text) {
  return Through(aws_byte_buf_append_encoding_uri_param, text).value_or("");
}

absl::StatusOr<std::string> DecodeKey(std::string text) {
  std::ranges::replace(text, '+', ' ');
  std::optional<std::string> key = Through(aws_byte_buf_append_decoding_uri, text);
  if (!key) return absl::UnavailableError("the answer has the invalid key " + Quoted(text));
  return *std::move(key);
}

std::string ContentMd5(std::span<const std::byte> body) {
  std::string digest(AWS_MD5_LEN, '\0');
  aws_byte_buf buffer = aws_byte_buf_from_empty_array(digest.data(), digest.size());
  const aws_byte_cursor cursor = aws_byte_cursor_from_array(body.data(), body.size());
  if (aws_md5_compute(Allocator(), &cursor, &buffer, 0) != AWS_OP_SUCCESS) return "";
  return absl::Base64Escape(digest);
}

}  // namespace shardkeep::s3
