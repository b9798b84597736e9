// Python's keyword arguments as the engine's options.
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

// Nothing here throws. The first mistake is kept, so that the call can fail on every rank.
class Arguments {
 public:
  // `call` has the communicator.
  Arguments(py::handle call, const py::dict& given);

  // Sets `field` if the argument is given.
  template <typename T>
  void Take(const char* name, T& field) {
    const py::object value = given_.attr("pop")(name, given_);
    if (value.is(given_)) return;
    Note(name, InPython([&] { Convert(value, field); }));
  }
  template <typename T>
  T Take(const char* name, T&& otherwise = {}) {
    Take(name, otherwise);
    return std::forward<T>(otherwise);
  }

  // Dotted names. None gives none, which the engine takes for all, so an empty list is a mistake.
  std::vector<std::string> TakeChoice(const char* name);

  RunOptions Run();
  SaveOptions ForSave(bool in_background);
  GatherOptions ForGather();
  // Without `comm` and `run`.
  LoadOptions LoadRules(Converter& converter);
  ExportOptions ExportRules();
  ExportOptions ForExport();
  Retention ForRetention();
  CheckpointerOptions ForCheckpointer();
  ResumeOptions ForResume(Converter& converter);

  const std::shared_ptr<Communicator>& comm() const { return comm_; }

  // Keeps a failure from elsewhere as a mistake.
  template <typename T>
  T Unless(absl::StatusOr<T> result) {
    mistake_.Update(result.status());
    return std::move(result).value_or(T());
  }
  void Note(const char* name, const absl::Status& status);
  // The first mistake. An argument that nothing has taken is one.
  absl::Status Finish();
  // Collective. If there is a mistake, raises it on every rank in place of the call that the others
  // make. That must not be a save, which is given Failing instead.
  void RefuseIfMistaken();

 private:
  template <typename Options>
  void TakeReplicaRules(Options& options);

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
  // A function, or null for None.
  static void Convert(py::handle value, Held& field);
  template <typename T>
  static void Convert(py::handle value, std::optional<T>& field) {
    field.reset();
    if (value.is_none()) return;
    // A mistake leaves no value, which could be taken for another mistake.
    T converted{};
    Convert(value, converted);
    field = std::move(converted);
  }
  template <typename T>
  static void Convert(py::handle value, std::vector<T>& field) {
    for (const py::handle item : ItemsOf(value)) Convert(item, field.emplace_back());
  }
  // None has none, a mapping has its pairs, and a string or a number is one.
  static py::list ItemsOf(py::handle value);

  py::handle call_;
  py::dict given_;
  std::shared_ptr<Communicator> comm_;
  absl::Status mistake_;
};

}  // namespace shardkeep::python
