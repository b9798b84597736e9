// Parses the command line of the example trainer, train.cc.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"

inline constexpr char kUsage[] = R"(usage: shardkeep_train [OPTION]... RUN STEPS TEXT...
  --device cpu|cuda
  --dropout RATE     (0.1)
  --save-every N     Steps between checkpoints (20)
  --local DIR        Save to a local tier in DIR
  --durable-every N  With --local, steps between checkpoints in RUN
  --initial PATH     Weights to start from, if RUN has no checkpoint
  --trace FILE       Write a trace for Perfetto
  --die-after STEP   Kill the last rank once that step is saved
  --die-saving STEP  Kill the last rank in the middle of that step's save)";

struct Arguments {
  explicit Arguments(const std::vector<std::string>& words) {
    std::vector<std::string> rest;
    for (size_t i = 0; i < words.size(); ++i) {
      if (!words[i].starts_with("--")) {
        rest.push_back(words[i]);
      } else if (i + 1 == words.size() || !Set(words[i], words[i + 1])) {
        throw std::runtime_error(kUsage);
      } else {
        ++i;
      }
    }
    if (rest.size() < 3 || !absl::SimpleAtoi(rest[1], &steps)) throw std::runtime_error(kUsage);
    run = rest[0];
    texts.assign(rest.begin() + 2, rest.end());
  }

  // Sets the option `name`. Returns false if the name is unknown or the value is invalid.
  bool Set(const std::string& name, const std::string& value) {
    if (name == "--dropout") return absl::SimpleAtod(value, &dropout);
    if (name == "--save-every") return absl::SimpleAtoi(value, &save_every);
    if (name == "--durable-every") return absl::SimpleAtoi(value, &durable_every.emplace());
    if (name == "--die-after") return absl::SimpleAtoi(value, &die_after.emplace());
    if (name == "--die-saving") return absl::SimpleAtoi(value, &die_saving.emplace());
    std::string* text = name == "--device"    ? &device
                        : name == "--initial" ? &initial
                        : name == "--local"   ? &local
                        : name == "--trace"   ? &trace
                                              : nullptr;
    if (text != nullptr) *text = value;
    return text != nullptr;
  }

  std::string run;
  int64_t steps = 0;
  std::vector<std::string> texts;
  std::string device = "cpu";
  double dropout = 0.1;
  int64_t save_every = 20;
  std::string initial;
  std::string trace;
  std::string local;
  std::optional<int64_t> durable_every;
  std::optional<int64_t> die_after;
  std::optional<int64_t> die_saving;
};
