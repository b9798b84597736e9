// Converts the keyword arguments of a Python call to the engine's options. The functions in
// calls.cc and checkpointer.cc each make an Arguments.
#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardkeep/binding/converter.h"
#include "shardkeep/dcp/checkpointer.h"
#include "shardkeep/storage/s3_store.h"

namespace shardkeep::python {

// The keyword arguments of one call. Taking an argument never throws. The first mistake, such as a
// value of the wrong type, is kept instead, so that the call can fail on every rank. Needs the GIL.
class Arguments {
 public:
  // `call` is the shardkeep._dispatch.Call, which has the communicator. `given` is copied.
  Arguments(py::handle call, const py::dict& given);

  // Removes the argument `name` and converts it into `field`. Leaves `field` as it is if the
  // argument was not given.
  template <typename T>
  void Take(const char* name, T& field) {
    const py::object value = given_.attr("pop")(name, given_);
    if (value.is(given_)) return;
    Note(name, InPython([&] { Convert(value, field); }));
  }
  // Removes the argument `name` and returns its value, or `otherwise` if it was not given.
  template <typename T>
  T Take(const char* name, T&& otherwise = {}) {
    Take(name, otherwise);
    return std::forward<T>(otherwise);
  }

  // Takes an argument that chooses keys by their dotted names. For None, returns an empty list,
  // which the engine takes to mean everything. An empty list from Python is therefore a mistake.
  std::vector<std::string> TakeChoice(const char* name);

  // Each function in this group takes the arguments that belong to one struct of options.
  RunOptions Run();
  SaveOptions ForSave(bool in_background);
  GatherOptions ForGather();
  // LoadRules and ExportRules leave `comm` and `run` unset.
  LoadOptions LoadRules(Converter& converter);
  ExportOptions ExportRules();
  ExportOptions ForExport();
  Retention ForRetention();
  CheckpointerOptions ForCheckpointer();
  ResumeOptions ForResume(Converter& converter);

  const std::shared_ptr<Communicator>& comm() const { return comm_; }

  // Returns the value of `result`. If `result` is an error, keeps the error as a mistake and
  // returns T().
  template <typename T>
  T Unless(absl::StatusOr<T> result) {
    mistake_.Update(result.status());
    return std::move(result).value_or(T());
  }
  // Keeps `status`, unless it is OK, as a mistake in the argument `name`.
  void Note(const char* name, const absl::Status& status);
  // Returns the first mistake, or OK. An argument that nothing has taken counts as a mistake, so
  // call Finish after taking them all.
  absl::Status Finish();
  // If there is a mistake, raises it, and makes the collective call that the other ranks are in
  // fail with it too. Does nothing if there is none. Not for a save, which is given the state
  // Failing(mistake) instead.
  void RefuseIfMistaken();

 private:
  template <typename Options>
  void TakeReplicaRules(Options& options);

  // Each Convert sets `field` from a Python value, or throws if the value does not fit.
  static void Convert(py::handle value, bool& field);
  static void Convert(py::handle value, int& field);
  static void Convert(py::handle value, int64_t& field);
  static void Convert(py::handle value, double& field);
  static void Convert(py::handle value, std::string& field);
  static void Convert(py::handle value, std::chrono::milliseconds& field);
  static void Convert(py::handle value, std::optional<Location>& field);
  static void Convert(py::handle value, Location& field);
  static void Convert(py::handle value, S3Options& field);
  static void Convert(py::handle value, std::pair<std::string, std::string>& field);
  static void Convert(py::handle value, std::map<std::string, double>& field);
  static void Convert(py::handle value, Policy& field);
  static void Convert(py::handle value, Padding& field);
  static void Convert(py::handle value, OnDiffering& field);
  static void Convert(py::handle value, ReplicaCheck& field);
  static void Convert(py::handle value, LoadMode& field);
  static void Convert(py::handle value, Format& field);
  static void Convert(py::handle value, DType& field);
  void Convert(py::handle value, Assets& field) const;
  static void Convert(py::handle value, py::dict& field);
  // Takes a Python function. None leaves `field` null.
  static void Convert(py::handle value, Held& field);
  template <typename T>
  static void Convert(py::handle value, std::optional<T>& field) {
    field.reset();
    if (value.is_none()) return;
    // Convert into a temporary, so that a mistake leaves `field` empty. A half-made value could be
    // reported as a second mistake.
    T converted{};
    Convert(value, converted);
    field = std::move(converted);
  }
  template <typename T>
  static void Convert(py::handle value, std::vector<T>& field) {
    for (const py::handle item : ItemsOf(value)) Convert(item, field.emplace_back());
  }
  // Returns the items of `value`: none for None, the pairs of a mapping, a string or a number as a
  // single item, and the elements of any other iterable.
  static py::list ItemsOf(py::handle value);

  py::handle call_;
  py::dict given_;
  std::shared_ptr<Communicator> comm_;
  absl::Status mistake_;
};

}  // namespace shardkeep::python
