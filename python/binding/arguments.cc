#include "shardkeep/binding/arguments.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/binding/fsspec_store.h"
#include "shardkeep/dcp/comm/operation.h"

namespace shardkeep::python {
namespace {

// The limit on a timeout: longer than any job, and far from overflowing.
constexpr double kLongestSeconds = 1e12;

[[noreturn]] void Expected(const std::string& kind, py::handle value) {
  Raise(absl::InvalidArgumentError(
      absl::StrCat("it must be ", kind, ", not ", Printable(Utf8(py::repr(value))))));
}

// Returns the enumerator whose number is the position of `value` in `names`. Raises if `value` is
// none of them.
template <typename Enum>
Enum OneOf(py::handle value, const std::vector<std::string>& names) {
  for (size_t i = 0; i < names.size(); ++i) {
    if (py::isinstance<py::str>(value) && Utf8(value) == names[i]) return static_cast<Enum>(i);
  }
  Expected("one of '" + absl::StrJoin(names, "', '") + "'", value);
}

// Returns a callback that passes its text to `function` of shardkeep._notices.
std::function<void(const std::string&)> Speaker(const char* function) {
  return [function](const std::string& words) {
    Notify([&] { py::module_::import("shardkeep._notices").attr(function)(Text(words)); });
  };
}

}  // namespace

Arguments::Arguments(py::handle call, const py::dict& given)
    : call_(call),
      given_(given.attr("copy")()),
      comm_(call.attr("communicator").cast<std::shared_ptr<Communicator>>()) {}

void Arguments::Note(const char* name, const absl::Status& status) {
  if (status.ok()) return;
  mistake_.Update(Within(
      absl::StrCat("`", name, "`"),
      absl::IsUnimplemented(status) ? status : absl::InvalidArgumentError(status.message())));
}

absl::Status Arguments::Finish() {
  for (const auto& [name, value] : given_) {
    mistake_.Update(
        absl::InvalidArgumentError("this call has no option " + Quoted(Utf8(py::str(name)))));
  }
  return mistake_;
}

void Arguments::RefuseIfMistaken() {
  if (Finish().ok()) return;
  Raise(Released(
      [&] { return Operation::Run(comm_, {}, [&](Operation& /*call*/) { return mistake_; }); }));
}

std::vector<std::string> Arguments::TakeChoice(const char* name) {
  const bool given = !given_.attr("get")(name).is_none();
  std::vector<std::string> names = Take<std::vector<std::string>>(name);
  if (given && names.empty()) {
    Note(name, absl::InvalidArgumentError("it is empty. For everything, give None"));
  }
  return names;
}

RunOptions Arguments::Run() {
  RunOptions run{.on_warning = Speaker("warn")};
  Take("threads", run.threads);
  Take("memory", run.memory);
  Take("use_nccl", run.use_nccl);
  Take("absent_timeout", run.timeouts.absent);
  Take("silent_timeout", run.timeouts.silent);
  Take("stalled_timeout", run.timeouts.stalled);
  if (const Held progress = Take<Held>("on_progress")) {
    run.on_progress = [progress](int64_t done, int64_t total) {
      Notify([&] { (*progress)(done, total); });
    };
  }
  return run;
}

template <typename Options>
void Arguments::TakeReplicaRules(Options& options) {
  Take("replica_check", options.replica_check);
  Take("fail_on_differing", options.fail_on_differing);
  options.comm = comm_;
  options.run = Run();
}

SaveOptions Arguments::ForSave(bool in_background) {
  SaveOptions options;
  TakeReplicaRules(options);
  Take("overwrite", options.overwrite);
  Take("max_file_size", options.max_file_size);
  Take("_as_dcp", options.as_dcp);
  if (const Held then = Take<Held>("on_committed")) {
    options.on_committed = [then] { return InPython([&] { (*then)(); }); };
  }
  if (in_background) {
    Take("deferred", options.deferred);
    Take("snapshot_memory", options.snapshot_memory);
    Take("device_memory", options.device_memory);
  }
  return options;
}

GatherOptions Arguments::ForGather() {
  GatherOptions options;
  Take("on_differing", options.on_differing);
  TakeReplicaRules(options);
  return options;
}

LoadOptions Arguments::LoadRules(Converter& converter) {
  LoadOptions options;
  Take("strict", options.strict);
  Take("on_missing", options.on_missing);
  Take("on_unexpected", options.on_unexpected);
  Take("on_mismatch", options.on_mismatch);
  Take("mode", options.mode);
  options.prefix = Take<std::optional<std::string>>("prefix").value_or("");
  Take("rename", options.rename);
  options.parts = TakeChoice("parts");
  Take("drop", options.drop);
  Take("ignore_trailing_ones", options.ignore_trailing_ones);
  Take("resize", options.resize);
  Take("padding", options.padding);
  Take("on_differing", options.on_differing);
  absl::StatusOr<State> overrides = converter.Lower(Take<py::dict>("overrides"));
  Note("overrides", overrides.status());
  if (overrides.ok() && overrides->As<Map>() != nullptr) {
    options.overrides = std::move(*overrides->As<Map>());
  }
  return options;
}

ExportOptions Arguments::ExportRules() {
  ExportOptions options;
  Take("format", options.format);
  Take("prefix", options.prefix);
  Take("rename", options.rename);
  options.parts = TakeChoice("parts");
  Take("drop", options.drop);
  Take("dtype", options.dtype);
  Take("on_differing", options.on_differing);
  Take("max_file_size", options.max_file_size);
  Take("world_size", options.world_size);
  Take("assets", options.assets);
  return options;
}

ExportOptions Arguments::ForExport() {
  ExportOptions options = ExportRules();
  Take("overwrite", options.overwrite);
  TakeReplicaRules(options);
  return options;
}

Retention Arguments::ForRetention() {
  Retention retention;
  Take("keep_last", retention.keep_last);
  Take("keep_every", retention.keep_every);
  Take("keep_best", retention.keep_best);
  Take("metric", retention.metric);
  Take("higher_is_better", retention.higher_is_better);
  return retention;
}

CheckpointerOptions Arguments::ForCheckpointer() {
  CheckpointerOptions options{.retention = ForRetention(), .on_log = Speaker("log")};
  TakeReplicaRules(options);
  Take("every_steps", options.when.every_steps);
  Take("every_seconds", options.when.every_seconds);
  Take("signals", options.when.signals);
  Take("check_steps", options.when.check_steps);
  Take("start_over", options.start_over);
  Take("incremental", options.incremental);
  Take("local", options.local);
  Take("durable_every", options.durable_every);
  Take("mirrors", options.mirrors);
  Take("background", options.background);
  Take("deferred", options.deferred);
  Take("snapshot_memory", options.snapshot_memory);
  Take("device_memory", options.device_memory);
  Take("max_file_size", options.max_file_size);
  Take("assets", options.assets);
  Take("export_every", options.export_every);
  Arguments exports(call_, Take<py::dict>("export_rules"));
  options.export_rules = exports.ExportRules();
  Note("export_rules", exports.Finish());
  Take("quiet", options.quiet);
  if (const auto trace = Take<std::optional<Location>>("trace_file")) {
    options.trace_file = trace->path();
    if (trace->store().HoldsObjects())
      Note("trace_file", absl::InvalidArgumentError("it must be a local file"));
  }
  return options;
}

ResumeOptions Arguments::ForResume(Converter& converter) {
  ResumeOptions options{.load = LoadRules(converter)};
  Take("step", options.step);
  Take("from_run", options.from_run);
  Take("initial", options.initial);
  Take("initial_step", options.initial_step);
  Arguments initial(call_, Take<py::dict>("initial_rules"));
  options.initial_rules = initial.LoadRules(converter);
  Note("initial_rules", initial.Finish());
  return options;
}

void Arguments::Convert(py::handle value, bool& field) {
  py::detail::make_caster<bool> caster;
  if (!caster.load(value, false)) Expected("True or False", value);
  field = caster;
}

void Arguments::Convert(py::handle value, int64_t& field) {
  if (PyBool_Check(value.ptr()) || PyIndex_Check(value.ptr()) == 0) Expected("an integer", value);
  field = PyLong_AsLongLong(value.ptr());
  if (PyErr_Occurred() != nullptr) throw py::error_already_set();
}

void Arguments::Convert(py::handle value, int& field) {
  int64_t wide = 0;
  Convert(value, wide);
  if (!std::in_range<int>(wide)) Expected("an integer of 32 bits", value);
  field = static_cast<int>(wide);
}

void Arguments::Convert(py::handle value, double& field) {
  field = PyFloat_AsDouble(value.ptr());
  if (PyErr_Occurred() != nullptr) throw py::error_already_set();
}

void Arguments::Convert(py::handle value, std::string& field) {
  if (!py::isinstance<py::str>(value)) Expected("a string", value);
  field = Utf8(value);
}

void Arguments::Convert(py::handle value, std::chrono::milliseconds& field) {
  double seconds = 0;
  Convert(value, seconds);
  if (!(seconds > 0)) Expected("a positive number of seconds", value);
  field =
      std::chrono::milliseconds(std::llround(std::ceil(std::min(seconds, kLongestSeconds) * 1e3)));
}

void Arguments::Convert(py::handle value, Location& field) {
  const py::tuple found = py::module_::import("shardkeep._stores").attr("resolve")(value);
  const auto path = found[0].cast<std::string>();
  const py::object store = found[1];
  if (store.is_none()) {
    field = path;
  } else if (py::hasattr(store, "endpoint")) {
    S3Options options;
    Convert(store, options);
    field = Location(Check(MakeS3Store(options)), path);
  } else {
    field = Location(MakeFsspecStore(store), path);
  }
}

// The error for a mistaken credential does not show the value, since it may be a secret.
void Arguments::Convert(py::handle value, S3Options& field) {
  for (const auto& [name, text] : {std::pair("endpoint", &field.endpoint),
                                   {"region", &field.region},
                                   {"profile", &field.profile},
                                   {"access_key", &field.access_key},
                                   {"secret_key", &field.secret_key},
                                   {"session_token", &field.session_token}}) {
    const py::object given = value.attr(name);
    if (given.is_none()) continue;
    if (!py::isinstance<py::str>(given)) {
      Raise(absl::InvalidArgumentError(absl::StrCat("the store's `", name, "` must be a string")));
    }
    *text = Utf8(given);
  }
  Convert(value.attr("anonymous"), field.anonymous);
  Convert(value.attr("idle_timeout"), field.idle_timeout);
  Convert(value.attr("retry_timeout"), field.retry_timeout);
}

void Arguments::Convert(py::handle value, std::optional<Location>& field) {
  if (!value.is_none()) Convert(value, field.emplace(""));
}

void Arguments::Convert(py::handle value, std::pair<std::string, std::string>& field) {
  const py::list names = ItemsOf(value);
  if (names.size() != 2) Expected("a mapping from saved names to wanted ones", value);
  Convert(names[0], field.first);
  Convert(names[1], field.second);
}

void Arguments::Convert(py::handle value, std::map<std::string, double>& field) {
  py::dict entries;
  Convert(value, entries);
  for (const auto& [key, number] : entries) {
    std::string name;
    Convert(key, name);
    Convert(number, field[name]);
  }
}

void Arguments::Convert(py::handle value, Policy& field) {
  field = OneOf<Policy>(value, {"error", "report"});
}

void Arguments::Convert(py::handle value, Padding& field) {
  field = OneOf<Padding>(value, {"keep", "zeros"});
}

void Arguments::Convert(py::handle value, OnDiffering& field) {
  field = OneOf<OnDiffering>(value, {"error", "first"});
}

void Arguments::Convert(py::handle value, ReplicaCheck& field) {
  field = OneOf<ReplicaCheck>(value, {"sampled", "whole"});
}

void Arguments::Convert(py::handle value, LoadMode& field) {
  field = OneOf<LoadMode>(value, {"auto", "direct", "exchange", "rank0"});
}

void Arguments::Convert(py::handle value, Format& field) {
  field = OneOf<Format>(value, {"native", "safetensors", "hf", "torch", "dcp"});
}

// Takes a torch.dtype, or its name.
void Arguments::Convert(py::handle value, DType& field) {
  const std::string name = Utf8(py::str(value));
  const std::optional<DType> dtype = DTypeNamed(name.substr(name.starts_with("torch.") ? 6 : 0));
  if (!dtype) Expected("a dtype of torch, or its name", value);
  field = *dtype;
}

// Only rank 0's assets are used, so the other ranks need not be able to read theirs.
void Arguments::Convert(py::handle value, Assets& field) const {
  if (comm_->rank() != 0) return;
  const auto read = py::cpp_function([&field](py::handle path) {
    Location location = "";
    Convert(path, location);
    Assets found = Check(ReadAssets(location));
    found.merge(field);
    field = std::move(found);
  });
  const auto add = py::cpp_function(
      [&field](const std::string& name, const py::bytes& contents) { field[name] = contents; });
  py::module_::import("shardkeep._assets").attr("collect")(value, read, add);
}

void Arguments::Convert(py::handle value, py::dict& field) {
  if (value.is_none()) return;
  if (!py::hasattr(value, "items")) Expected("a mapping", value);
  field.attr("update")(value);
}

void Arguments::Convert(py::handle value, Held& field) {
  if (value.is_none()) return;
  if (PyCallable_Check(value.ptr()) == 0) Expected("a function", value);
  field = Hold(py::reinterpret_borrow<py::object>(value));
}

py::list Arguments::ItemsOf(py::handle value) {
  if (value.is_none()) return py::list();
  if (py::hasattr(value, "items")) return value.attr("items")();
  if (py::isinstance<py::str>(value) || !py::isinstance<py::iterable>(value)) {
    return py::make_tuple(value);
  }
  return py::reinterpret_borrow<py::object>(value);
}

}  // namespace shardkeep::python
