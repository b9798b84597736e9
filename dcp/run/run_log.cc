#include "shardkeep/dcp/run/run_log.h"

#include <cstdio>
#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/comm/operation.h"

namespace shardkeep {
namespace {

// The trace is a JSON array in the Trace Event Format, with an event on each line. Each addition
// overwrites kTraceEnd and writes it again, so the file is valid JSON between additions.
constexpr std::string_view kTraceStart =
    R"([{"name":"process_name","ph":"M","pid":1,"args":{"name":"Shardkeep"}})";
constexpr std::string_view kTraceEnd = "\n]\n";

int64_t Microseconds(const Phase& phase) {
  return std::chrono::duration_cast<std::chrono::microseconds>(phase.start.time_since_epoch())
      .count();
}

// Returns one rank's trace events for a call. Each rank is a track. The phase "wait" is left out,
// since it overlaps the call before. The names are Shardkeep's own, and need no escaping.
std::string EventsOf(int rank, const std::string& title, const Timing& timing) {
  std::span<const Phase> phases = timing.phases;
  if (phases.size() > 1 && phases[0].name == "wait") phases = phases.subspan(1);
  const int64_t end =
      Microseconds(phases.back()) + static_cast<int64_t>(phases.back().seconds * 1e6);
  std::string events = absl::StrFormat(
      ",\n"
      R"({"name":"thread_name","ph":"M","pid":1,"tid":%d,"args":{"name":"rank %d"}})",
      rank + 1, rank);
  const auto add = [&](const std::string& name, int64_t start, int64_t stop,
                       std::string_view args) {
    absl::StrAppendFormat(&events,
                          ",\n"
                          R"({"name":"%s","ph":"X","pid":1,"tid":%d,"ts":%d,"dur":%d,"args":{%s}})",
                          name, rank + 1, start, stop - start, args);
  };
  add(title, Microseconds(phases[0]), end,
      absl::StrFormat(R"("job_bytes":%d,"blocked_seconds":%f)", timing.job_bytes,
                      timing.blocked_seconds));
  for (size_t i = 0; i < phases.size(); ++i) {
    add(phases[i].name, Microseconds(phases[i]),
        i + 1 < phases.size() ? Microseconds(phases[i + 1]) : end, "");
  }
  return events;
}

}  // namespace

RunOptions RunLog::run() {
  RunOptions run = options_.run;
  run.on_warning = [this](const std::string& warning) { WarnHere(warning); };
  return run;
}

void RunLog::Log(const std::string& line) {
  if (options_.quiet || options_.comm->rank() != 0) return;
  const std::scoped_lock lock(mutex_);
  if (options_.on_log) return Notify("on_log", [&] { options_.on_log(line); });
  std::fputs(absl::StrCat("shardkeep: ", line, "\n").c_str(), stderr);
}

void RunLog::Warn(const std::string& warning) {
  if (options_.comm->rank() == 0) WarnHere(warning);
}

void RunLog::WarnHere(const std::string& warning) {
  const std::scoped_lock lock(mutex_);
  shardkeep::Warn(options_.run, warning);
}

void RunLog::Notify(const char* name, absl::FunctionRef<void()> callback) {
  const absl::Status status = Guarded([&] {
    callback();
    return absl::OkStatus();
  });
  if (!status.ok()) WarnHere(absl::StrCat("`", name, "` threw: ", status.message()));
}

absl::Status RunLog::OpenTrace() {
  return options_.trace_file.empty() ? absl::OkStatus() : AddToTrace("");
}

absl::Status RunLog::AddToTrace(const std::string& events) {
  const std::filesystem::path path = options_.trace_file;
  std::error_code ignored;
  if (path.has_parent_path()) std::filesystem::create_directories(path.parent_path(), ignored);
  // Opening for appending creates the file if it is absent.
  std::ofstream(path, std::ios::app).flush();
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::ate | std::ios::binary);
  const int64_t size = file.tellg();
  const auto read = [&](int64_t offset, size_t count) {
    std::string text(count, '\0');
    file.seekg(offset).read(text.data(), std::ssize(text));
    return text;
  };
  if (size == 0) {
    file << kTraceStart;
  } else if (size > 0) {
    if (read(0, kTraceStart.size()) != kTraceStart) {
      return absl::AlreadyExistsError(Quoted(path.string()) + " is not a trace of Shardkeep's");
    }
    // A killed job may have left half a line, so the end is after the last whole event.
    const int64_t from = std::max<int64_t>(0, size - 1024);
    const size_t last = read(from, size - from).rfind("}}");
    const int64_t end =
        last == std::string::npos ? std::ssize(kTraceStart) : from + static_cast<int64_t>(last) + 2;
    if (size - end > std::ssize(kTraceEnd)) std::filesystem::resize_file(path, end, ignored);
    file.seekp(end);
  }
  if (file << events + std::string(kTraceEnd) << std::flush) return absl::OkStatus();
  return absl::UnavailableError("cannot write the trace " + Quoted(path.string()));
}

void RunLog::Trace(const std::shared_ptr<Communicator>& comm, const std::string& title,
                   const Timing& timing) {
  if (options_.trace_file.empty()) return;
  const auto add = [&](const auto& events) { return AddToTrace(absl::StrJoin(events, "")); };
  const absl::Status status = Operation::Run(comm, run(), [&](Operation& operation) {
    return operation.Report(EventsOf(operation.rank(), title, timing), add);
  });
  if (!status.ok()) Warn(absl::StrCat("the trace lacks '", title, "': ", status.message()));
}

std::string Describe(const Timing& timing) {
  const int64_t reused = timing.job_bytes_reused;
  return absl::StrFormat("%s%s in %.3f s (%s/s)", HumanBytes(timing.job_bytes),
                         reused > 0 ? " written and " + HumanBytes(reused) + " reused" : "",
                         timing.seconds,
                         HumanBytes(static_cast<int64_t>(timing.bytes_per_second())));
}

}  // namespace shardkeep
