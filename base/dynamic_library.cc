#include "shardkeep/base/dynamic_library.h"

#include <dlfcn.h>

#include <stdexcept>

namespace shardkeep {

std::string DynamicLibrary::TryFiles(int flags) {
  std::string complaint;
  for (const std::string& file : files_) {
    if (handle_) break;
    void* handle = ::dlopen(file.c_str(), RTLD_LAZY | flags);
    if (handle != nullptr && ::dlsym(handle, proof_.c_str()) != nullptr) handle_ = handle;
    if (const char* error = ::dlerror()) complaint = error;
  }
  return complaint;
}

bool DynamicLibrary::IsLoaded() {
  const std::scoped_lock lock(mutex_);
  // A program that links the library has its own copies of the library's variables, and only a
  // lookup in the default scope finds those.
  if (!handle_ && ::dlsym(RTLD_DEFAULT, proof_.c_str()) != nullptr) handle_ = RTLD_DEFAULT;
  TryFiles(RTLD_NOLOAD);
  return handle_.has_value();
}

absl::Status DynamicLibrary::Open() {
  if (IsLoaded()) return absl::OkStatus();
  const std::scoped_lock lock(mutex_);
  const std::string complaint = TryFiles(RTLD_LOCAL);
  if (handle_) return absl::OkStatus();
  return absl::UnimplementedError("Shardkeep cannot open " + title_ + " (" + complaint +
                                  "). Install it, or add its folder to LD_LIBRARY_PATH");
}

void* DynamicLibrary::FindIfThere(const char* symbol) {
  if (const absl::Status opened = Open(); !opened.ok()) {
    throw std::runtime_error(std::string(opened.message()));
  }
  return ::dlsym(handle_.value_or(nullptr), symbol);
}

void* DynamicLibrary::Find(const char* symbol) {
  void* address = FindIfThere(symbol);
  if (address == nullptr) throw std::runtime_error("the loaded " + title_ + " lacks " + symbol);
  return address;
}

}  // namespace shardkeep
