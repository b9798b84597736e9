#include "shardkeep/binding/reports.h"

#include <pybind11/stl.h>

namespace shardkeep::python {
namespace {

using pybind11::literals::operator""_a;

py::object Class(const char* name) { return py::module_::import("shardkeep").attr(name); }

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
                         "job_bytes"_a = timing.job_bytes,
                         "job_bytes_reused"_a = timing.job_bytes_reused);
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
      "bytes"_a = info.bytes, "bytes_reused"_a = info.bytes_reused, "pinned"_a = info.pinned,
      "sequence"_a = info.sequence, "parent"_a = TextOrNone(info.parent), "time"_a = info.time,
      "local"_a = info.local, **FieldsOf(info.label));
}

py::tuple TupleOf(const Dims& dims) { return py::cast(std::vector(dims.begin(), dims.end())); }

py::object StatsObject(const Stats& stats) {
  const auto number = [&](double value) {
    return stats.finite > 0 ? std::optional(value) : std::nullopt;
  };
  return Class("TensorStats")(number(stats.min), number(stats.max), number(stats.mean()),
                              stats.norm(), stats.nans, stats.infs);
}

py::dict StatsByKey(std::span<const TensorStats> tensors) {
  py::dict by_key;
  for (const auto& [key, stats] : tensors) by_key[Text(key)] = StatsObject(stats);
  return by_key;
}

py::object InfoOf(const Inspection& inspection, const ListedKey& listed) {
  const EntryTotals totals = inspection.TotalsOf(listed.entries);
  const Entry& entry = inspection.checkpoint->catalog().entries[listed.entries[0]];
  const bool is_tensor = !listed.is_group && entry.kind == EntryKind::kTensor;
  py::list path;
  py::list blocks;
  if (listed.is_group) {
    path = Text(listed.key).attr("split")(".");
  } else {
    for (const Key& key : entry.path) path.append(KeyOf(key));
  }
  if (is_tensor) {
    for (const Piece& piece : PiecesToRead(entry, 0, Box::Whole(entry.shape))) {
      blocks.append(py::make_tuple(TupleOf(piece.box.offset), TupleOf(piece.box.shape)));
    }
  }
  const char* kind = listed.is_group                   ? "group"
                     : is_tensor                       ? "tensor"
                     : entry.kind == EntryKind::kValue ? "value"
                                                       : "per_rank";
  return Class("KeyInfo")(
      Text(listed.key), py::tuple(path), kind, TextOrNone(is_tensor ? ToString(entry.dtype) : ""),
      is_tensor ? py::object(TupleOf(entry.shape)) : py::none(), blocks, totals.bytes,
      totals.stats ? StatsObject(*totals.stats) : py::none(),
      listed.is_group ? py::dict() : StatsByKey(inspection.PartsOf(listed.entries[0])));
}

py::list ListOf(const std::vector<Difference>& differences) {
  py::list list;
  for (const Difference& one : differences)
    list.append(Class("Difference")(Text(one.key), Text(one.detail)));
  return list;
}

}  // namespace

py::object ReportOf(const SaveReport& report) {
  return Class("SaveReport")("path"_a = Text(report.path), "bytes_written"_a = report.bytes_written,
                             "bytes_reused"_a = report.bytes_reused, "local"_a = report.local,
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
                               "path"_a = TextOrNone(result.path), "local"_a = result.local,
                               "lost_step"_a = result.lost_step,
                               "report"_a = ReportOf(result.report, call),
                               **FieldsOf({result.step, result.epoch, result.tag, result.metrics}));
}

py::object ReportOf(const Label& label) { return Class("Label")(**FieldsOf(label)); }

py::list ReportOf(const std::vector<CheckpointInfo>& infos) {
  py::list list;
  for (const CheckpointInfo& info : infos) list.append(InfoOf(info));
  return list;
}

py::list ReportOf(const Inspection& inspection) {
  py::list list;
  for (const ListedKey& listed : inspection.listed) list.append(InfoOf(inspection, listed));
  return list;
}

py::object ReportOf(const VerifyReport& report) {
  py::dict checkpoints;
  for (const VerifyReport& one : report.checkpoints) checkpoints[Text(one.name)] = ReportOf(one);
  return Class("VerifyReport")(
      "files"_a = report.files, "bytes"_a = report.bytes, "has_checksums"_a = report.has_checksums,
      "damage"_a = ListOf(report.damage), "non_finite"_a = StatsByKey(report.non_finite),
      "checkpoints"_a = checkpoints);
}

py::object ReportOf(const DiffReport& report) {
  py::dict distances;
  for (const auto& [key, detail, distance, tied] : report.differences) {
    if (distance)
      distances[Text(key)] = Class("Distance")(distance->largest, distance->relative, ListOf(tied));
  }
  return Class("DiffReport")("compared"_a = report.compared,
                             "differences"_a = ListOf(report.differences),
                             "distances"_a = distances, "ties"_a = ListOf(report.ties));
}

py::object ReportOf(const CopyReport& report) {
  return Class("CopyReport")(
      "checkpoints"_a = report.checkpoints, "bytes_copied"_a = report.bytes_copied,
      "bytes_shared"_a = report.bytes_shared, "bytes_present"_a = report.bytes_present,
      "damage"_a = ListOf(report.damage), "warnings"_a = ListOf(report.warnings));
}

}  // namespace shardkeep::python
