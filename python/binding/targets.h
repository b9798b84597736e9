// Prepares the Python state of a save or a load for the engine, so that any mistake in the state or
// the arguments fails the call on every rank. calls.cc and checkpointer.cc use it.
#pragma once

#include "shardkeep/binding/arguments.h"
#include "shardkeep/binding/converter.h"

namespace shardkeep::python {

// Returns `state` as a State to save or, if the state or the arguments have a mistake, a State that
// fails the save. Call after every argument has been taken.
inline State ToSave(Converter& converter, py::handle state, Arguments& arguments) {
  State lowered = arguments.Unless(converter.Lower(state));
  const absl::Status mistake = arguments.Finish();
  if (!mistake.ok()) return Failing(mistake);
  return lowered;
}

// A Python state that is being loaded into.
class Target {
 public:
  Target(py::handle call, Converter& converter, py::handle source, Arguments& arguments)
      : call_(call),
        converter_(converter),
        state_(arguments.Unless(source.is_none() ? State()
                                                 : converter.LowerTemplate(source, slot_))) {}

  State& state() { return state_; }

  // Sets the hooks of `options`, so that the load asks Python to vet pickled values, and writes
  // back to Python as its last step. All ranks then share a failure to write back. The Target must
  // outlive the load.
  void Attach(LoadOptions& options) {
    options.vet = [this](const Typed& value) {
      const std::string* name = nullptr;
      for (const State& part : value.parts) name = name != nullptr ? name : part.As<std::string>();
      return InPython([&] {
        call_.attr("values").attr("vet")(value.type, Text(name != nullptr ? *name : ""),
                                         value.parts.size());
      });
    };
    options.on_loaded = [this](State& loaded) {
      return InPython([&] {
        Check(converter_.WriteBack(slot_, loaded));
        call_.attr("finish_load")();
      });
    };
  }

 private:
  py::handle call_;
  Converter& converter_;
  Slot slot_;
  State state_;
};

}  // namespace shardkeep::python
