// Writes a pickle of protocol 2, with only the opcodes that torch.load(weights_only=True) accepts.
// The exports in file_writer.cc and dcp_writer.cc use it.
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

// Returns the part of a typed value that is written in place of the whole, such as the text of a
// Path or the items of a deque. Returns null if no single part will do. `parts` begins with the
// name of the type.
const proto::Value* PlainStandIn(const proto::Value::Sequence& parts);

// Builds a pickle in memory. Each function that is named for a kind of object adds one such object.
// A `Body` is a callback, and the objects that it adds become the items of the enclosing object.
class PickleWriter {
 public:
  using Body = absl::FunctionRef<void()>;

  void None() { bytes_ += 'N'; }
  void Bool(bool flag) { bytes_ += flag ? '\x88' : '\x89'; }
  void Integer(int64_t number);
  // Adds a str, or a bytes object if `text` is not UTF-8.
  void Text(std::string_view text);
  // Adds a tuple of integers.
  void Integers(const Dims& numbers);
  // Adds a torch.Size.
  void Size(const Dims& shape);

  void Tuple(Body items);
  void List(Body items);
  // `items` must add keys and values in turn.
  void Dict(Body items);
  // Adds an OrderedDict whose attribute `_metadata` is another OrderedDict. Both bodies must add
  // keys and values in turn.
  void StateDict(Body items, Body metadata);

  // Adds a class, a function or a constant, by its name with its module, such as "torch.Size".
  void Global(const std::string& name);
  void Call(const std::string& function, Body arguments);
  // Adds an instance of `type` that is made without its constructor. `state` must add exactly one
  // object, which becomes the instance's state.
  void Object(const std::string& type, Body state);

  // Adds a row-major tensor that is all of the storage with the key `storage`.
  void Tensor(DType dtype, const Dims& shape, const std::string& storage);
  // Adds a plain value. A type that weights_only would refuse becomes the nearest type that it
  // accepts: a deque becomes a list, for example, and a Path a str.
  void Value(const proto::Value& value);

  // Returns whether any value has been written as another type than its own since the last call.
  bool TakeChanged() { return std::exchange(changed_, false); }
  // Ends the pickle and returns its bytes.
  std::string Finish() && { return std::move(bytes_) + '.'; }

 private:
  void OrderedDict(Body items);
  void Real(double number);
  void Bytes(std::string_view data);
  void BigInteger(const std::string& digits);
  void Values(const proto::Value::Sequence& items, int first = 0);
  // Adds a dict from a list of (key, value) tuples.
  void Pairs(const proto::Value& list);
  // Typed, Simplified and NumPy each add a typed value, or add nothing and return false if they
  // have no form for it.
  bool Typed(const proto::Value::Sequence& parts);
  bool Simplified(const proto::Value::Sequence& parts);
  bool NumPy(const proto::Value::Sequence& parts);
  // Adds the elements at the start of `data` as nested lists of this shape, and consumes them.
  // `kind` is NumPy's letter for their type.
  void Numbers(char kind, size_t size, Dims shape, std::string_view& data);

  std::string bytes_ = "\x80\x02";
  // The memo key of each global that has been written.
  absl::flat_hash_map<std::string, uint32_t> globals_;
  bool changed_ = false;
};

}  // namespace shardkeep
