// The model that train.cc trains: a small decoder-only transformer over bytes.
#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

inline constexpr int64_t kVocabulary = 256;
inline constexpr int64_t kContext = 64;
inline constexpr int64_t kWidth = 64;
inline constexpr int64_t kHeads = 4;
inline constexpr int64_t kLayers = 2;

struct Block : torch::nn::Module {
  torch::Tensor Forward(torch::Tensor x, double dropout) {
    const auto qkv = attend(norm1(x)).view({x.size(0), kContext, 3, kHeads, kWidth / kHeads});
    const auto parts = qkv.permute({2, 0, 3, 1, 4}).unbind();
    const auto mixed = torch::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0.0,
                                                           /*is_causal=*/true);
    x = x + project(mixed.transpose(1, 2).flatten(2));
    return x + torch::dropout(down(torch::gelu(up(norm2(x)))), dropout, /*train=*/true);
  }

  torch::nn::LayerNorm norm1 = register_module("norm1", torch::nn::LayerNorm(std::vector{kWidth}));
  torch::nn::Linear attend = register_module("attend", torch::nn::Linear(kWidth, 3 * kWidth));
  torch::nn::Linear project = register_module("project", torch::nn::Linear(kWidth, kWidth));
  torch::nn::LayerNorm norm2 = register_module("norm2", torch::nn::LayerNorm(std::vector{kWidth}));
  torch::nn::Linear up = register_module("up", torch::nn::Linear(kWidth, 4 * kWidth));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(4 * kWidth, kWidth));
};

struct Transformer : torch::nn::Module {
  Transformer() {
    for (int64_t i = 0; i < kLayers; ++i) blocks->push_back(std::make_shared<Block>());
  }

  // Takes bytes of shape [batch, kContext], and returns the scores of the next byte at each
  // position.
  torch::Tensor Forward(const torch::Tensor& bytes, double dropout) {
    torch::Tensor x = tokens(bytes) + positions->weight;
    for (const auto& block : *blocks) x = block->as<Block>()->Forward(x, dropout);
    return head(x);
  }

  torch::nn::Embedding tokens =
      register_module("tokens", torch::nn::Embedding(kVocabulary, kWidth));
  torch::nn::Embedding positions =
      register_module("positions", torch::nn::Embedding(kContext, kWidth));
  torch::nn::ModuleList blocks = register_module("blocks", torch::nn::ModuleList());
  torch::nn::Linear head = register_module("head", torch::nn::Linear(kWidth, kVocabulary));
};
