// The data loader of train.cc: batches of text, in an order that is shuffled anew for each epoch.
#pragma once

#include <torch/types.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "model.h"

inline constexpr int64_t kBatch = 12;

// Every rank has an identical Loader, so that any number of ranks sees the same data. A checkpoint
// needs only its two counters, `epoch` and `position`.
struct Loader {
  torch::Tensor Next() {
    std::vector<torch::Tensor> rows;
    while (std::ssize(rows) < kBatch) {
      if (position >= windows()) {
        position = 0;
        ++epoch;
      }
      if (shuffled_epoch != epoch) Shuffle();
      rows.push_back(text.narrow(0, order[position++] * kContext, kContext + 1));
    }
    return torch::stack(rows);
  }

  int64_t windows() const { return (text.size(0) - 1) / kContext; }

  void Shuffle() {
    order.resize(windows());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, std::mt19937_64(epoch));
    shuffled_epoch = epoch;
  }

  torch::Tensor text;
  int64_t epoch = 0;
  int64_t position = 0;

  std::vector<int64_t> order;
  int64_t shuffled_epoch = -1;
};
