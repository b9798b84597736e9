#include "shardkeep/binding/reports.h"

#include <pybind11/stl.h>

namespace shardkeep::python {
namespace {

using pybind11::literals::operator""_a;

py::object Class(const char* name) { return py::module_::import("shardkeep._reports").attr(name); }

py::object TextOrNone(const std::string& text) {
  return text.empty() ? py::none() : py::object(Text(text));
}

py::list ListOf(const std::vector<std::string>& texts) {
  py::list list;
  for (const std::string& text : texts) list.append(Text(text));
  return list;
}

py::list ListOf(const std::vector<Mismatch>& mismatches) {
  const py::object make = Class("Mismatch");
  py::list list;
  for (const auto& [key, saved, wanted] : mismatches) list.append(make(Text(key), saved, wanted));
  return list;
}

py::object TimingOf(const Timing& timing) {
  py::dict phases;
  for (const Phase& phase : timing.phases) {
    phases[Text(phase.name)] = phases.attr("get")(phase.name, 0).cast<double>() + phase.seconds;
  }
  return Class("Timing")("phases"_a = phases, "seconds"_a = timing.seconds,
                         "blocked_seconds"_a = timing.blocked_seconds,
                         "job_bytes"_a = timing.job_bytes);
}

py::dict FieldsOf(const Label& label) {
  py::dict metrics;
  for (const auto& [name, value] : label.metrics) metrics[Text(name)] = value;
  return py::dict("step"_a = label.step, "epoch"_a = label.epoch, "tag"_a = Text(label.tag),
                  "metrics"_a = metrics);
}

py::object InfoOf(const CheckpointInfo& info) {
  return Class("CheckpointInfo")(
      "name"_a = Text(info.name), "format"_a = info.format,
      "condition"_a = ToString(info.condition), "damage"_a = Text(info.damage),
      "bytes"_a = info.bytes, "pinned"_a = info.pinned, "sequence"_a = info.sequence,
      "parent"_a = TextOrNone(info.parent), "time"_a = info.time, **FieldsOf(info.label));
}

py::tuple TupleOf(const Dims& dims) { return py::cast(std::vector(dims.begin(), dims.end())); }

py::object InfoOf(const Entry& entry) {
  py::list path;
  for (const Key& key : entry.path) path.append(KeyOf(key));
  const py::object make = Class("KeyInfo");
  const py::str key = Text(Dotted(entry.path));
  if (entry.kind != EntryKind::kTensor) {
    return make(key, py::tuple(path), entry.kind == EntryKind::kValue ? "value" : "per_rank",
                py::none(), py::none(), py::list());
  }
  py::list blocks;
  for (const Piece& piece : PiecesToRead(entry, 0, Box::Whole(entry.shape))) {
    blocks.append(py::make_tuple(TupleOf(piece.box.offset), TupleOf(piece.box.shape)));
  }
  return make(key, py::tuple(path), "tensor", ToString(entry.dtype), TupleOf(entry.shape), blocks);
}

}  // namespace

py::object ReportOf(const SaveReport& report) {
  return Class("SaveReport")("path"_a = Text(report.path), "bytes_written"_a = report.bytes_written,
                             "differing"_a = ListOf(report.differing),
                             "warnings"_a = ListOf(report.warnings),
                             "timing"_a = TimingOf(report.timing));
}

py::object ReportOf(const LoadReport& report, py::handle call) {
  return Class("LoadReport")(
      "missing"_a = ListOf(report.missing), "unexpected"_a = ListOf(report.unexpected),
      "mismatched"_a = ListOf(report.mismatched), "cast"_a = ListOf(report.cast),
      "resized"_a = ListOf(report.resized), "unfilled"_a = call.attr("unfilled"),
      "bytes_read"_a = report.bytes_read, "mode"_a = ToString(report.mode),
      "label"_a = report.label ? ReportOf(*report.label) : py::none(),
      "warnings"_a = ListOf(report.warnings), "timing"_a = TimingOf(report.timing));
}

py::object ReportOf(const ResumeResult& result, py::handle call) {
  return Class("ResumeResult")("source"_a = ToString(result.source),
                               "path"_a = TextOrNone(result.path),
                               "report"_a = ReportOf(result.report, call),
                               **FieldsOf({result.step, result.epoch, result.tag, result.metrics}));
}

py::object ReportOf(const Label& label) { return Class("Label")(**FieldsOf(label)); }

py::list ReportOf(const std::vector<CheckpointInfo>& infos) {
  py::list list;
  for (const CheckpointInfo& info : infos) list.append(InfoOf(info));
  return list;
}

py::list ReportOf(const Catalog& catalog) {
  py::list list;
  for (const Entry& entry : catalog.entries) list.append(InfoOf(entry));
  return list;
}

py::object ReportOf(const VerifyReport& report) {
  return Class("VerifyReport")("files"_a = report.files, "bytes"_a = report.bytes,
                               "has_checksums"_a = report.has_checksums,
                               "damage"_a = ListOf(report.damage));
}

py::object ReportOf(const DiffReport& report) {
  py::list differences;
  for (const auto& [key, detail] : report.differences) {
    differences.append(Class("Difference")(Text(key), Text(detail)));
  }
  return Class("DiffReport")("compared"_a = report.compared, "differences"_a = differences);
}

}  // namespace shardkeep::python
