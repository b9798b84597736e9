// What the commands of shardkeep_test_job (job.cc, background.cc and transfers.cc) share: their
// arguments, and measuring and printing figures.
#pragma once

#include <cstdint>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"

namespace shardkeep::testing {

using Arguments = std::vector<std::string>;

// Returns the number that follows the word `label` in /proc/self/`file`. Throws if there is none.
inline int64_t ProcSelfNumber(const std::string& file, const std::string& label) {
  std::ifstream in("/proc/self/" + file);
  int64_t number = 0;
  for (std::string word; in >> word;) {
    if (word == label && in >> number) return number;
  }
  throw std::runtime_error(file + " has no " + label);
}

// Prints the line "LABEL RANK NUMBER", which `figures` in helpers.py parses.
inline void Print(const std::string& label, int rank, int64_t number) {
  std::cout << absl::StrCat(label, " ", rank, " ", number, "\n") << std::flush;
}

}  // namespace shardkeep::testing
