// Libraries that are opened at run time.
#include "shardkeep/base/dynamic_library.h"

#include <cstdlib>

#include "support/checks.h"

namespace shardkeep::testing {
namespace {

TEST_CASE("a library that the program has loaded is used, whatever its file is called") {
  static DynamicLibrary library("the C library", {"libabsent.so"}, "getenv");
  CHECK(library.IsLoaded());
  CHECK(SK_ADDRESS_IN(library, getenv)("PATH") == std::getenv("PATH"));
  CHECK_THROWS(library.Find("no_such_function"));
}

TEST_CASE("an absent library, or one of another version, is named in the error") {
  DynamicLibrary absent("Absent 1", {"libabsent.so"}, "absent_function");
  CHECK_FALSE(absent.IsLoaded());
  CheckError(absent.Open(), Code::kUnimplemented, {"Absent 1", "libabsent.so", "LD_LIBRARY_PATH"});
  CHECK_THROWS(absent.Find("absent_function"));
  DynamicLibrary too_old("C 99", {"libc.so.6"}, "absent_function");
  CheckError(too_old.Open(), Code::kUnimplemented, {"C 99", "absent_function"});
}

}  // namespace
}  // namespace shardkeep::testing
