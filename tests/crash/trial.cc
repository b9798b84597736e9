#include "crash/trial.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "crash/versions.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/status.h"
#include "shardkeep/storage/memory_store.h"

namespace shardkeep::testing {
namespace {

CheckpointerOptions KeepingOne(std::shared_ptr<Communicator> comm) {
  return {.retention = {.keep_last = 1}, .quiet = true, .comm = std::move(comm), .run = Quietly()};
}

// Returns the options of an export. A Hugging Face folder gets a file for each tensor.
ExportOptions ExportingAs(Format format, std::shared_ptr<Communicator> comm) {
  ExportOptions options{.format = format, .overwrite = true, .comm = std::move(comm)};
  options.run = Quietly();
  if (format == Format::kHuggingFace) {
    options.prefix = "";
    options.max_file_size = 1;
    options.assets = {{"config.json", "{}"}};
  }
  return options;
}

absl::Status Tidy(bool is_tidy) {
  return is_tidy ? absl::OkStatus() : absl::InternalError("litter stays");
}

}  // namespace

void Trial::Begin() {
  start_ = disk_.position();
  counting_ = true;
}

void Trial::BeginWithRival(int64_t version) {
  rival_version_ = version;
  Begin();
}

int Trial::Intercept(std::string_view call, const std::string& file) {
  if (const int error = also_fail ? also_fail(call, file) : 0) return error;
  if (!counting_ || ++calls_ != chosen_call_) return 0;
  chosen_at_ = disk_.position();
  if (!rival_version_) return EIO;
  rival_outcome_ = SaveInRun(*rival_version_, path_.path(), Communicator::Single());
  return 0;
}

void Trial::Promise(int64_t version) {
  const std::scoped_lock lock(promises_mutex_);
  promised_.emplace_back(disk_.position(), version);
}

absl::Status Trial::Save(int64_t version, bool background) {
  return job_.Run([&](int rank) -> absl::Status {
    const SaveOptions options{.overwrite = version > 1, .comm = job_.comm(rank), .run = Quietly()};
    const State state = Version(version, rank, kRanks);
    if (background) {
      SK_ASSIGN_OR_RETURN(const SaveHandle handle, SaveAsync(state, path_, options));
      SK_RETURN_IF_ERROR(handle.Result().status());
    } else {
      SK_RETURN_IF_ERROR(shardkeep::Save(state, path_, options).status());
    }
    Promise(version);
    return absl::OkStatus();
  });
}

absl::Status Trial::SaveInRun(int64_t version) {
  is_run_ = true;
  return job_.Run([&](int rank) { return SaveInRun(version, path_, job_.comm(rank)); });
}

absl::Status Trial::SaveInRun(int64_t version, const Location& root,
                              const std::shared_ptr<Communicator>& comm) {
  CheckpointerOptions options = KeepingOne(comm);
  options.callbacks.on_committed = [&](const Label& /*label*/, const SaveReport& /*report*/) {
    Promise(version);
  };
  SK_ASSIGN_OR_RETURN(Checkpointer run, Checkpointer::Open(root, options));
  State state = Version(version, comm->rank(), comm->size());
  if (has_frozen && comm->rank() == 0) state["frozen"] = Frozen();
  SK_RETURN_IF_ERROR(run.Save(state, version).status());
  return run.Close();
}

absl::Status Trial::Export(int64_t version, Format format) {
  exported_as_ = format;
  return job_.Run([&](int rank) -> absl::Status {
    SK_RETURN_IF_ERROR(shardkeep::Export(Version(version, rank, kRanks), path_,
                                         ExportingAs(format, job_.comm(rank)))
                           .status());
    Promise(version);
    return absl::OkStatus();
  });
}

absl::Status Trial::Pin(int64_t version) {
  SK_RETURN_IF_ERROR(job_.Run([&](int rank) -> absl::Status {
    SK_ASSIGN_OR_RETURN(Checkpointer run, Checkpointer::Open(path_, KeepingOne(job_.comm(rank))));
    return run.Pin(version);
  }));
  pinned_from_ = disk_.position();
  return absl::OkStatus();
}

absl::Status Trial::CutEverywhere(const Disk::Ignore& ignore) {
  SK_RETURN_IF_ERROR(Within("the rival", rival_outcome_));
  std::set<std::tuple<Image, int64_t, bool>> seen;
  for (size_t cut = std::max(start_, chosen_at_.load()); cut <= disk_.position(); ++cut) {
    int64_t oldest = 0;
    for (const auto& [position, version] : promised_) oldest = position <= cut ? version : oldest;
    for (const Image& image : disk_.AfterPowerCut(cut, ignore)) {
      if (!seen.emplace(image, oldest, cut >= pinned_from_).second) continue;
      ++images;
      if (const absl::Status fault = Recover(image, oldest, cut >= pinned_from_); !fault.ok()) {
        std::string where = absl::StrCat("after ", cut, " events, with");
        for (const auto& [name, bytes] : image) absl::StrAppend(&where, " ", name);
        return Within(where, fault);
      }
    }
  }
  return absl::OkStatus();
}

absl::Status Trial::Recover(const Image& image, int64_t oldest, bool pinned) const {
  const Location path(MakeMemoryStore(), kPath);
  for (const auto& [name, bytes] : image) {
    SK_RETURN_IF_ERROR(Ok(path.store().Create(name, 0))->WriteAt(0, AsBytes(bytes)));
  }
  const absl::StatusOr<int64_t> version = VersionAt(path);
  SK_RETURN_IF_ERROR(IgnoreAbsence(version.status()));
  if (version.value_or(0) < oldest) {
    return absl::InternalError(absl::StrCat("version ", oldest, " is lost"));
  }
  if (is_run_) return RecoverRun(path, version.value_or(0), pinned);
  if (exported_as_) return RecoverExport(path, *exported_as_);
  SK_RETURN_IF_ERROR(
      shardkeep::Save(Version(9, 0, 1), path, {.overwrite = true, .run = Quietly()}).status());
  return Tidy(Ok(path.store().List(kPath)).size() == 2);
}

absl::Status Trial::RecoverRun(const Location& path, int64_t newest, bool pinned) const {
  CheckpointerOptions options = KeepingOne(nullptr);
  options.background = false;
  SK_ASSIGN_OR_RETURN(Checkpointer run, Checkpointer::Open(path, options));
  int pins = 0;
  int of_last_step = 0;
  for (const CheckpointInfo& info : Ok(run.Checkpoints())) {
    if (info.condition == Condition::kDamaged) return absl::InternalError(info.damage);
    if (info.condition == Condition::kUnfinished) continue;
    SK_ASSIGN_OR_RETURN(const int64_t version, VersionAt(path / info.name));
    if (version != info.label.step) return absl::InternalError("a step has other values");
    pins += info.pinned ? 1 : 0;
    of_last_step += version == newest ? 1 : 0;
  }
  if (pinned && pins == 0) return absl::InternalError("the pin is lost");
  State state = Version(0, 0, 1);
  SK_ASSIGN_OR_RETURN(const ResumeResult resumed, run.Resume(state));
  if (resumed.step != newest) return absl::InternalError("it resumes at another step");
  SK_RETURN_IF_ERROR(run.Save(state, 9).status());
  SK_RETURN_IF_ERROR(run.Close());
  // Two jobs' checkpoints of one step do not replace each other, so one history may stay.
  const int64_t extra = std::ssize(Ok(path.store().List(kPath))) - 1 - pins;
  return Tidy(extra == 0 || (rival_version_ && of_last_step == 2 && extra <= 2));
}

absl::Status Trial::RecoverExport(const Location& path, Format format) const {
  if (format == Format::kHuggingFace && VersionAt(path).ok()) {
    SK_RETURN_IF_ERROR(path.store().Stat((path / "config.json").path()).status());
  }
  SK_RETURN_IF_ERROR(
      shardkeep::Export(Version(9, 0, 1), path, ExportingAs(format, nullptr)).status());
  SK_ASSIGN_OR_RETURN(const int64_t version, VersionAt(path));
  if (version != 9) return absl::InternalError("the next export does not show");
  for (const Location& folder : {path, path.Parent()}) {
    const auto names = path.store().List(folder.path());
    for (const std::string& name : names.value_or(std::vector<std::string>())) {
      SK_RETURN_IF_ERROR(Tidy(!name.ends_with(".draft")));
    }
  }
  return absl::OkStatus();
}

}  // namespace shardkeep::testing
