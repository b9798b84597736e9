// Converts the engine's reports to the Python package's classes, for calls.cc and
// checkpointer.cc to return. Needs the GIL.
#pragma once

#include "shardkeep/binding/bridge.h"
#include "shardkeep/dcp/checkpointer.h"
#include "shardkeep/dcp/tools.h"
#include "shardkeep/dcp/tools/inspection.h"

namespace shardkeep::python {

py::object ReportOf(const SaveReport& report);
// `call` is the shardkeep._dispatch.Call, which supplies the report's `unfilled`: the tensors that
// are still on the meta device.
py::object ReportOf(const LoadReport& report, py::handle call);
py::object ReportOf(const ResumeResult& result, py::handle call);
py::object ReportOf(const Label& label);
py::list ReportOf(const std::vector<CheckpointInfo>& infos);
py::list ReportOf(const Inspection& inspection);
py::object ReportOf(const CopyReport& report);
py::object ReportOf(const VerifyReport& report);
py::object ReportOf(const DiffReport& report);

}  // namespace shardkeep::python
