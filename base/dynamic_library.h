// A shared library that is opened when it is first needed, and is not linked. dcp/cuda/ and
// dcp/comm/mpi/ reach CUDA, NCCL and Open MPI this way. So one build runs on machines without those
// libraries, and uses the very copies that torch, mpi4py or a C++ trainer has loaded.
#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"

// The address of the symbol `text` in `library`, with the type of the function or variable
// `declared`. Each use looks the symbol up once.
#define SK_ADDRESS_AS(library, text, declared)                                                 \
  ([] {                                                                                        \
    static const auto address = reinterpret_cast<decltype(&(declared))>((library).Find(text)); \
    return address;                                                                            \
  }())
// The address of `name` in `library`, with the type that the library's own header gives it.
#define SK_ADDRESS_IN(library, name) SK_ADDRESS_AS(library, #name, ::name)

namespace shardkeep {

// Thread-safe. A library that has been opened is never closed.
class DynamicLibrary {
 public:
  // `title` names the library in errors. `files` are the names that the dynamic loader knows it by.
  // `proof` is a symbol that only a usable version of the library has.
  DynamicLibrary(std::string title, std::vector<std::string> files, std::string proof)
      : title_(std::move(title)), files_(std::move(files)), proof_(std::move(proof)) {}

  // Returns whether the process has loaded the library. Loads nothing.
  bool IsLoaded();
  // Takes the copy that the process has loaded, or else loads the system's. Returns Unimplemented,
  // with the loader's reason, if there is none.
  absl::Status Open();
  // Returns the address of `symbol`. Throws if Open fails, or if the library has no such symbol.
  void* Find(const char* symbol);
  // As Find, but returns null for a symbol that only some versions of the library have.
  void* FindIfThere(const char* symbol);

 private:
  // Tries each of `files_` with these flags of dlopen. Returns the loader's last complaint.
  std::string TryFiles(int flags);

  const std::string title_;
  const std::vector<std::string> files_;
  const std::string proof_;
  std::mutex mutex_;
  std::optional<void*> handle_;
};

}  // namespace shardkeep
