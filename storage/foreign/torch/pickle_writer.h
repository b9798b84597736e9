// Writing a pickle of protocol 2, with only the opcodes that torch.load(weights_only=True) takes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "shardkeep/planner/box.h"
#include "shardkeep/planner/dtype.h"
#include "shardkeep/proto/value.pb.h"

namespace shardkeep {

// The part of a typed value that is written in its place, or null if no one part will do.
const proto::Value* PlainStandIn(const proto::Value::Sequence& parts);

// Each function adds one object. What a `Body` adds becomes the items of that.
class PickleWriter {
 public:
  using Body = absl::FunctionRef<void()>;

  void None() { bytes_ += 'N'; }
  void Bool(bool flag) { bytes_ += flag ? '\x88' : '\x89'; }
  void Integer(int64_t number);
  // Bytes, if it is not UTF-8.
  void Text(std::string_view text);
  void Integers(const Dims& numbers);
  void Size(const Dims& shape);

  void Tuple(Body items);
  void List(Body items);
  // Keys and values in turn.
  void Dict(Body items);
  // The same for an OrderedDict, and for the one that is its attribute `_metadata`.
  void StateDict(Body items, Body metadata);

  // A name with its module, as in "torch.Size".
  void Global(const std::string& name);
  void Call(const std::string& function, Body arguments);
  // An object that is made without its constructor, and is then given one object as its state.
  void Object(const std::string& type, Body state);

  // A row-major tensor that is all of the storage with this key.
  void Tensor(DType dtype, const Dims& shape, const std::string& storage);
  // What weights_only would refuse becomes the nearest thing that it takes. docs/exports.md lists
  // them.
  void Value(const proto::Value& value);

  // Whether anything was added as another type than its own since the last call.
  bool TakeChanged() { return std::exchange(changed_, false); }
  std::string Finish() && { return std::move(bytes_) + '.'; }

 private:
  void OrderedDict(Body items);
  void Real(double number);
  void Bytes(std::string_view data);
  void BigInteger(const std::string& digits);
  void Values(const proto::Value::Sequence& items, int first = 0);
  void Pairs(const proto::Value& list);
  bool Typed(const proto::Value::Sequence& parts);
  bool Simplified(const proto::Value::Sequence& parts);
  bool NumPy(const proto::Value::Sequence& parts);
  void Numbers(char kind, size_t size, Dims shape, std::string_view& data);

  std::string bytes_ = "\x80\x02";
  absl::flat_hash_map<std::string, uint32_t> globals_;
  bool changed_ = false;
};

}  // namespace shardkeep
