// The entry point of the `shardkeep` command. It parses the arguments, starts MPI under mpirun,
// calls a subcommand from cli/commands.h or cli/run_commands.h, and sets the exit status.
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <span>

#include "absl/strings/strip.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/cli/commands.h"
#include "shardkeep/cli/run_commands.h"
#include "shardkeep/storage/s3_store.h"

#ifdef SHARDKEEP_WITH_MPI
#include "shardkeep/dcp/comm/mpi_library.h"
#endif

namespace shardkeep::cli {
namespace {

constexpr char kFooter[] =
    R"(A PATH is a checkpoint folder, a run folder (its newest checkpoint), a file of safetensors or
torch.save, or a folder of Hugging Face or torch.distributed.checkpoint.
It may be an s3:// URL. Under mpirun, the ranks share the work of reading data.
Exit status: 0 fine, 1 damaged or different, 2 anything else.)";

// Starts and ends MPI, but only under mpirun: starting MPI takes longer than most commands do.
class Job {
 public:
  Job() {
#ifdef SHARDKEEP_WITH_MPI
    if (LaunchedRanks() == 1) return;
    const absl::Status opened = OpenMpiLibrary();
    // Under another launcher, a process without MPI acts alone.
    if (std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr) failure_ = opened;
    started_ = opened.ok();
    int provided = 0;
    if (started_) SK_MPI(MPI_Init_thread)(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
#endif
  }
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() {
#ifdef SHARDKEEP_WITH_MPI
    if (started_) SK_MPI(MPI_Finalize)();
#endif
  }

  absl::StatusOr<std::shared_ptr<Communicator>> Ranks() const {
    SK_RETURN_IF_ERROR(failure_);
    return started_ ? Communicator::Default() : Communicator::Single();
  }

 private:
  bool started_ = false;
  absl::Status failure_;
};

// Turns a path argument into a Location. `profile` is the AWS profile for an s3:// URL, or empty.
absl::StatusOr<Location> Locate(const std::string& path, const std::string& profile) {
  // A local path is not made absolute: the command never changes its working folder, and prints a
  // path as it was typed.
  if (SchemeOf(path).empty()) return Location(path).At(path);
  if (profile.empty() || SchemeOf(path) != "s3") return Location(path);
  SK_ASSIGN_OR_RETURN(std::shared_ptr<Store> store, MakeS3Store({.profile = profile}));
  return Location(std::move(store), path);
}

void AddRunOptions(CLI::App& command, RunOptions& run) {
  command.add_option("--threads", run.threads, "I/O threads for each rank")
      ->type_name("N")
      ->default_str("8, or 32 for S3");
  command.add_option("--memory", run.memory, "Most memory for buffers on each rank, such as 64MiB")
      ->transform(CLI::AsSizeValue(false).description(""))
      ->type_name("SIZE")
      ->default_str("256MiB");
  for (const auto& [name, meaning, timeout] :
       {std::tuple("--absent-timeout", "Wait this long for a rank to join", &run.timeouts.absent),
        {"--silent-timeout", "Wait this long for a rank's heartbeat", &run.timeouts.silent},
        {"--stalled-timeout", "Wait this long for I/O to move", &run.timeouts.stalled}}) {
    const auto set = [timeout](double seconds) {
      *timeout =
          std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
    };
    command.add_option_function<double>(name, set, meaning)
        ->check(CLI::Range(1e-3, 1e9).description(""))
        ->type_name("SECONDS")
        ->default_str(std::to_string(timeout->count() / 1000));
  }
}

void AddConvertOptions(CLI::App& command, ExportOptions& options,
                       std::vector<std::string>& assets) {
  using Words = std::vector<std::string>;
  const auto set_format = [&](const std::string& name) { options.format = FormatNamed(name); };
  command
      .add_option_function<std::string>("--to", set_format,
                                        "By default as DST's extension says, or else native")
      ->check(CLI::IsMember({"native", "safetensors", "hf", "torch", "dcp"}))
      ->type_name("FORMAT");
  const auto set_prefix = [&](const std::string& prefix) { options.prefix = prefix; };
  command
      .add_option_function<std::string>("--prefix", set_prefix,
                                        "Take only what lies under KEY, as if it were the root")
      ->type_name("KEY");
  const auto set_renames = [&](const Words& pairs) {
    for (const std::string& pair : pairs) {
      const size_t middle = pair.find('=');
      if (middle == std::string::npos) throw CLI::ValidationError("--rename", "it must be OLD=NEW");
      options.rename.emplace_back(pair.substr(0, middle), pair.substr(middle + 1));
    }
  };
  for (CLI::Option* repeated :
       {command.add_option_function<Words>("--rename", set_renames, "Rename a key or a subtree")
            ->type_name("OLD=NEW"),
        command.add_option("--part", options.parts, "Take only these keys and subtrees")
            ->type_name("KEY"),
        command.add_option("--drop", options.drop, "Leave out keys, with wildcards")
            ->type_name("PATTERN"),
        command
            .add_option("--assets", assets,
                        "For hf: a file, or a folder with config and tokenizer files")
            ->type_name("PATH")}) {
    repeated->allow_extra_args(false);
  }
  const auto set_dtype = [&](const std::string& name) { options.dtype = DTypeNamed(name); };
  const std::map<std::string, std::string> short_names = {
      {"fp16", "float16"}, {"bf16", "bfloat16"}, {"fp32", "float32"}, {"fp64", "float64"}};
  command.add_option_function<std::string>("--dtype", set_dtype, "Cast floating tensors")
      ->transform(CLI::Transformer(short_names).description(""))
      ->check(CLI::IsMember({"float16", "bfloat16", "float32", "float64"}))
      ->type_name("TYPE");
  const auto set_differing = [&](const std::string& name) {
    options.on_differing = name == "first" ? OnDiffering::kFirst : OnDiffering::kError;
  };
  command
      .add_option_function<std::string>(
          "--on-differing", set_differing,
          "With first, the lowest rank's copy of a tensor stands for those that differ")
      ->check(CLI::IsMember({"error", "first"}))
      ->type_name("RULE");
  command.add_option("--max-file-size", options.max_file_size, "For hf and native, such as 2GB")
      ->transform(CLI::AsSizeValue(true).description(""))
      ->type_name("SIZE");
  command
      .add_option("--world-size", options.world_size,
                  "For native and dcp: ranks to shard for; by default, as many as SRC has")
      ->type_name("N");
  command.add_flag("--overwrite", options.overwrite, "Replace what is at DST, in one step");
  command.footer("--rename, --part, --drop and --assets may be repeated.");
}

void AddInspectOptions(CLI::App& command, InspectArguments& arguments) {
  InspectScope& scope = arguments.scope;
  CLI::Option* keys =
      command
          .add_option("--keys", scope.keys, "Show only these keys, with wildcards; may be repeated")
          ->allow_extra_args(false)
          ->type_name("PATTERN");
  CLI::Option* depth =
      command.add_option("--depth", scope.depth, "Sum up what lies below N parts of a dotted name")
          ->type_name("N");
  CLI::Option* stats = command.add_flag(
      "--stats", scope.stats,
      "Read the tensors, and show their minimum, maximum, mean, norm, NaN and inf");
  command.add_option("--map", arguments.map, "Draw which rank holds what of one tensor")
      ->type_name("KEY")
      ->excludes(keys, depth, stats);
}

void AddPruneOptions(CLI::App& command, Retention& retention, PruneOptions& options) {
  command.add_option("--keep-last", retention.keep_last, "Keep the last N steps")->type_name("N");
  command
      .add_option("--keep-every", retention.keep_every, "Keep the steps that are multiples of N")
      ->type_name("N");
  CLI::Option* best =
      command.add_option("--keep-best", retention.keep_best, "Keep the N with the lowest --metric")
          ->type_name("N");
  best->needs(command.add_option("--metric", retention.metric, "The metric for --keep-best")
                  ->type_name("NAME")
                  ->needs(best));
  command.add_flag("--higher-is-better", retention.higher_is_better, "Keep the highest instead")
      ->needs(best);
  command.add_flag("--unfinished", options.unfinished,
                   "Also clear unfinished saves, which fails one that is under way");
  command.add_flag("--dry-run", options.dry_run, "Only say what would be removed");
  command.footer("The newest checkpoint always stays, and so do pinned and damaged ones.");
}

absl::StatusOr<int> Dispatch(int argc, char** argv, const std::shared_ptr<Communicator>& comm) {
  CLI::App app("Inspect, check, compare, convert, copy and prune sharded checkpoints.",
               "shardkeep");
  app.footer(kFooter);
  app.set_version_flag("--version", "shardkeep " SHARDKEEP_VERSION);
  app.require_subcommand(0, 1);
  std::string first;
  std::string second;
  RunOptions run;

  InspectArguments listing;
  CLI::App& inspect =
      *app.add_subcommand("inspect", "Show the keys, shapes, dtypes, layouts and sizes");
  inspect.add_option("PATH", first, "The checkpoint")->required()->type_name("");
  AddInspectOptions(inspect, listing);

  CLI::App& verify = *app.add_subcommand("verify", "Read every byte, and check every checksum");
  verify.add_option("PATH", first, "The checkpoint")->required()->type_name("");
  VerifyScope checks;
  verify.add_flag("--finite", checks.finite, "Also fail if a tensor has a NaN or an infinity");
  verify.add_flag("--all", checks.all, "Check every checkpoint of the run at PATH");

  CLI::App& diff =
      *app.add_subcommand("diff", "Compare two checkpoints bit for bit, whatever their layouts");
  diff.add_option("A", first, "The first checkpoint")->required()->type_name("");
  diff.add_option("B", second, "The second checkpoint")->required()->type_name("");
  DiffScope measures;
  diff.add_flag("--stats", measures.stats,
                "Show how far the tensors are apart, the furthest first");

  ExportOptions conversion{.comm = comm};
  std::vector<std::string> assets;
  CLI::App& convert =
      *app.add_subcommand("convert", "Write a checkpoint in another format, or for other ranks");
  convert.add_option("SRC", first, "The checkpoint to read")->required()->type_name("");
  convert.add_option("DST", second, "The folder or file to write")->required()->type_name("");
  AddConvertOptions(convert, conversion, assets);

  CLI::App& copy = *app.add_subcommand("copy", "Copy a checkpoint or a run, and verify the copy");
  copy.add_option("SRC", first, "The checkpoint or run folder")->required()->type_name("");
  copy.add_option("DST", second, "The path of the copy, which may have been begun")
      ->required()
      ->type_name("");

  CLI::App& ls = *app.add_subcommand("ls", "List the checkpoints of a run, the newest last");
  ls.add_option("ROOT", first, "The run folder")->required()->type_name("");

  Retention retention;
  PruneOptions pruning;
  CLI::App& prune =
      *app.add_subcommand("prune", "Remove the checkpoints of a run that no rule keeps");
  prune.add_option("ROOT", first, "The run folder")->required()->type_name("");
  AddPruneOptions(prune, retention, pruning);
  std::optional<std::string> local;
  for (CLI::App* command : {&ls, &prune}) {
    command->add_option("--local", local, "Include this node's part of the local tier in DIR")
        ->type_name("DIR");
  }

  bool json = false;
  for (CLI::App* command : {&inspect, &verify, &diff, &copy, &ls})
    command->add_flag("--json", json, "Print JSON");
  for (CLI::App* command : {&inspect, &verify, &diff, &convert, &copy})
    AddRunOptions(*command, run);
  std::vector<std::string> profiles;
  for (CLI::App* command : {&inspect, &verify, &diff, &convert, &copy, &ls, &prune}) {
    command
        ->add_option("--profile", profiles,
                     "The AWS profile for s3://; with two paths, one for each")
        ->allow_extra_args(false)
        ->type_name("NAME");
  }

  const bool speaks = comm->rank() == 0;
  app.add_subcommand("doctor", "Check that Shardkeep is right and fast on this machine and PATH");

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return speaks ? app.exit(request) : kFine;
  } catch (const CLI::ParseError& error) {
    const std::string problem(absl::StripPrefix(error.what(), "shardkeep: "));
    return absl::InvalidArgumentError(Printable(problem) + ". See --help");
  }
  conversion.run = run;
  if (std::ssize(profiles) > (diff.parsed() || convert.parsed() || copy.parsed() ? 2 : 1)) {
    return absl::InvalidArgumentError("--profile is given more often than there are paths");
  }
  if (profiles.empty()) profiles.emplace_back();
  SK_ASSIGN_OR_RETURN(const Location one, Locate(first, profiles.front()));
  SK_ASSIGN_OR_RETURN(const Location other, Locate(second, profiles.back()));
  if (inspect.parsed()) return RunInspect(one, listing, {comm, run}, json);
  if (verify.parsed()) return RunVerify(one, checks, {comm, run}, json);
  if (diff.parsed()) return RunDiff(one, other, measures, {comm, run}, json);
  if (copy.parsed()) return RunCopy(one, other, {comm, run}, json);
  std::vector<Location> asset_places;
  for (const std::string& path : assets) {
    SK_ASSIGN_OR_RETURN(asset_places.emplace_back(""), Locate(path, profiles.front()));
  }
  if (convert.parsed()) return RunConvert(one, other, asset_places, conversion);
  if (local) pruning.local = *local;
  if (ls.parsed()) return speaks ? RunLs(one, pruning.local, json) : kFine;
  if (prune.parsed()) return speaks ? RunPrune(one, retention, pruning) : kFine;
  if (speaks) std::cerr << app.help();
  return kOtherFailure;
}

// Replaces this process with the doctor, which is part of the Python package. A wheel's command
// (python/command.py) names the Python that has the package. Returns only if there is no Python.
int RunDoctor(std::span<char*> arguments) {
  const char* named = std::getenv("SHARDKEEP_PYTHON");
  std::string python = named != nullptr ? named : "python3";
  // `python -m` would import whatever the current folder has under the name of a module.
  std::string option = "-c";
  std::string program =
      "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
      "runpy.run_module('shardkeep._doctor', run_name='__main__')";
  std::vector<char*> command = {python.data(), option.data(), program.data()};
  command.insert(command.end(), arguments.begin(), arguments.end());
  command.push_back(nullptr);
  ::execvp(python.c_str(), command.data());
  std::perror(
      "shardkeep: the doctor needs Python with the package shardkeep, and python3 cannot be run");
  return kOtherFailure;
}

int Main(int argc, char** argv) {
  // The doctor starts MPI itself, which can be done only once for a rank.
  if (argc > 1 && std::string_view(argv[1]) == "doctor")
    return RunDoctor(std::span(argv, argc).subspan(2));
  // With SIGXFSZ ignored, a write past `ulimit -f` is an error like a full disk, and the partial
  // files are removed.
  std::signal(SIGXFSZ, SIG_IGN);
  const Job job;
  int exit_status = kOtherFailure;
  bool speaks = true;
  const absl::Status status = Guarded([&]() -> absl::Status {
    SK_ASSIGN_OR_RETURN(const std::shared_ptr<Communicator> comm, job.Ranks());
    speaks = comm->rank() == 0;
    SK_ASSIGN_OR_RETURN(exit_status, Dispatch(argc, argv, comm));
    return std::cout.flush() ? absl::OkStatus() : absl::UnavailableError("cannot write the output");
  });
  if (status.ok()) return exit_status;
  if (speaks) std::cerr << "shardkeep: " << status.message() << "\n";
  return absl::IsDataLoss(status) ? kDamagedOrDifferent : kOtherFailure;
}

}  // namespace
}  // namespace shardkeep::cli

int main(int argc, char** argv) { return shardkeep::cli::Main(argc, argv); }
