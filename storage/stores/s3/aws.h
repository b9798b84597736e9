// The AWS C runtime's strings, handles and start-up, in C++ terms.
#pragma once

#include <aws/common/byte_buf.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

struct aws_client_bootstrap;
struct aws_event_loop_group;

namespace shardkeep::s3 {

inline aws_byte_cursor Cursor(std::string_view text) {
  return aws_byte_cursor_from_array(text.data(), text.size());
}
inline std::string_view View(aws_byte_cursor cursor) {
  return {reinterpret_cast<const char*>(cursor.ptr), cursor.len};
}

template <auto kRelease>
struct Releaser {
  template <typename T>
  void operator()(T* object) const {
    kRelease(object);
  }
};
template <typename T, auto kRelease>
using Owned = std::unique_ptr<T, Releaser<kRelease>>;

// Starts the libraries, the first time. They are never shut down, since a save may outlast main.
aws_allocator* Allocator();

// For a call of the runtime's that has just failed on this thread.
absl::Status LastError(const std::string& action);

// The threads that do all stores' network I/O. A forked process gets its own.
struct Network {
  aws_event_loop_group* loops = nullptr;
  aws_client_bootstrap* bootstrap = nullptr;
};
absl::StatusOr<Network> SharedNetwork();

// Percent-encoding. Only the first leaves slashes alone.
std::string EncodePath(std::string_view text);
std::string EncodeParameter(std::string_view text);
// As in a listing, where a plus is a space.
absl::StatusOr<std::string> DecodeKey(std::string text);

// The value of a Content-MD5 header. Empty where the system forbids MD5.
std::string ContentMd5(std::span<const std::byte> body);

}  // namespace shardkeep::s3
