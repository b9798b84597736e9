#include "shardkeep/storage/foreign/compression.h"

#include <zlib.h>
#include <zstd.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {
namespace {

constexpr int64_t kStep = 256 << 10;

absl::Status TooLarge(int64_t most) {
  return absl::DataLossError("a part of it is larger than " + HumanBytes(most));
}

// One step of decompression. A decoder consumes some of the input and fills some of the output, and
// shortens both views by as much. It returns whether the stream has ended.
using Decoder = absl::FunctionRef<absl::StatusOr<bool>(std::string_view&, std::span<char>&)>;

// Feeds `bytes` of the file through `decode`, and passes the output to `sink`.
absl::Status Drain(ReadFile& file, Range bytes, int64_t most, Decoder decode, Sink sink) {
  std::string output(std::clamp<int64_t>(4 * bytes.size(), 4096, kStep), '\0');
  std::string chunk;
  std::string_view input;
  for (int64_t total = 0;;) {
    if (input.empty() && bytes.size() > 0) {
      SK_ASSIGN_OR_RETURN(chunk, ReadString(file, bytes.start, std::min(bytes.size(), kStep)));
      bytes.start += std::ssize(chunk);
      input = chunk;
    }
    const size_t given = input.size();
    std::span<char> room = output;
    SK_ASSIGN_OR_RETURN(const bool ended, decode(input, room));
    const std::string_view made(output.data(), output.size() - room.size());
    total += std::ssize(made);
    if (total > most) return TooLarge(most);
    SK_RETURN_IF_ERROR(sink(made));
    if (ended && input.empty() && bytes.size() == 0) return absl::OkStatus();
    if (made.empty() && input.size() == given) {
      return absl::DataLossError("compressed data does not end where it should");
    }
  }
}

absl::Status Inflate(ReadFile& file, Range bytes, int64_t most, Sink sink) {
  z_stream stream{};
  if (inflateInit2(&stream, -MAX_WBITS) != Z_OK)
    return absl::ResourceExhaustedError("out of memory");
  const absl::Cleanup end = [&] { inflateEnd(&stream); };
  const auto decode = [&](std::string_view& input, std::span<char>& room) -> absl::StatusOr<bool> {
    stream.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(input.data()));
    stream.avail_in = static_cast<uInt>(input.size());
    stream.next_out = reinterpret_cast<Bytef*>(room.data());
    stream.avail_out = static_cast<uInt>(room.size());
    const int result = inflate(&stream, Z_NO_FLUSH);
    input.remove_prefix(input.size() - stream.avail_in);
    room = room.last(stream.avail_out);
    if (result == Z_OK || result == Z_BUF_ERROR || result == Z_STREAM_END) {
      return result == Z_STREAM_END;
    }
    return absl::DataLossError("its deflated data is invalid");
  };
  return Drain(file, bytes, most, decode, sink);
}

absl::Status DecompressZstd(ReadFile& file, Range bytes, int64_t most, Sink sink) {
  const std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> context(ZSTD_createDCtx(),
                                                                   ZSTD_freeDCtx);
  if (context == nullptr) return absl::ResourceExhaustedError("out of memory");
  const auto decode = [&](std::string_view& input, std::span<char>& room) -> absl::StatusOr<bool> {
    ZSTD_inBuffer in{input.data(), input.size(), 0};
    ZSTD_outBuffer out{room.data(), room.size(), 0};
    const size_t result = ZSTD_decompressStream(context.get(), &out, &in);
    input.remove_prefix(in.pos);
    room = room.subspan(out.pos);
    if (ZSTD_isError(result) == 0) return result == 0;
    return absl::DataLossError(
        absl::StrCat("its zstd data is invalid: ", ZSTD_getErrorName(result)));
  };
  return Drain(file, bytes, most, decode, sink);
}

class StringFile final : public ReadFile {
 public:
  explicit StringFile(std::string contents) : contents_(std::move(contents)) {}

  int64_t size() const override { return std::ssize(contents_); }
  bool IsCached(int64_t /*offset*/, int64_t /*size*/) override { return true; }

  absl::Status ReadAt(int64_t offset, std::span<std::byte> out, Caching /*caching*/) override {
    SK_RETURN_IF_ERROR(CheckHasBytes(*this, offset, std::ssize(out)));
    contents_.copy(reinterpret_cast<char*>(out.data()), out.size(), offset);
    return absl::OkStatus();
  }

 private:
  std::string contents_;
};

}  // namespace

absl::Status UnpackTo(ReadFile& file, const Packed& run, int64_t most, Sink sink) {
  return (run.compression == Compression::kDeflate ? Inflate : DecompressZstd)(file, run.bytes,
                                                                               most, sink);
}

// The result grows only as data is decompressed, so a false size in the file reserves no memory.
absl::StatusOr<std::string> Unpack(ReadFile& file, const Packed& run, int64_t most) {
  if (run.compression == Compression::kStored) {
    if (run.bytes.size() > most) return TooLarge(most);
    return ReadString(file, run.bytes.start, run.bytes.size());
  }
  std::string contents;
  SK_RETURN_IF_ERROR(UnpackTo(file, run, most, [&](std::string_view more) {
    contents += more;
    return absl::OkStatus();
  }));
  return contents;
}

absl::StatusOr<std::string> Compress(std::string_view contents) {
  std::string frame(ZSTD_compressBound(contents.size()), '\0');
  const size_t size =
      ZSTD_compress(frame.data(), frame.size(), contents.data(), contents.size(), 1);
  if (ZSTD_isError(size) != 0) return absl::ResourceExhaustedError(ZSTD_getErrorName(size));
  frame.resize(size);
  return frame;
}

std::shared_ptr<ReadFile> FileOf(std::string contents) {
  return std::make_shared<StringFile>(std::move(contents));
}

}  // namespace shardkeep
