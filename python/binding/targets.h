// The state of a call, with any mistake in it or in the arguments made known to every rank.
#pragma once

#include "shardkeep/binding/arguments.h"
#include "shardkeep/binding/converter.h"

namespace shardkeep::python {

// After every argument has been taken.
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

  // Makes the load write back to Python as its last step, so that all ranks share a failure of
  // that.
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
