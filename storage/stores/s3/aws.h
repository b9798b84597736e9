// C++ wrappers for the strings, handles and start-up of the AWS C runtime. Only the other files of
// this folder use them.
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
// Owns an object of a C library, which `kRelease` frees.
template <typename T, auto kRelease>
using Owned = std::unique_ptr<T, Releaser<kRelease>>;

// Returns the runtime's allocator. The first call starts the libraries, which are never shut down,
// since a save may outlast main.
aws_allocator* Allocator();

// Returns the error "cannot `action`: cause" for a call of the runtime that has just failed on this
// thread.
absl::Status LastError(const std::string& action);

// The threads that do the network I/O of all S3 stores.
struct Network {
  aws_event_loop_group* loops = nullptr;
  aws_client_bootstrap* bootstrap = nullptr;
};
// Returns the process's Network, which the first call starts. A forked process gets its own.
absl::StatusOr<Network> SharedNetwork();

// Return `text` percent-encoded. EncodePath leaves slashes alone, and EncodeParameter does not.
std::string EncodePath(std::string_view text);
std::string EncodeParameter(std::string_view text);
// Decodes a percent-encoded key of a listing, in which a plus stands for a space.
absl::StatusOr<std::string> DecodeKey(std::string text);

// Returns the value of the Content-MD5 header for `body`, or an empty string where the system
// forbids MD5.
std::string ContentMd5(std::span<const std::byte> body);

}  // namespace shardkeep::s3
