"""The order of the doctor's checks, and the tidying after them. `__main__.py` calls `examine`."""

import secrets

import torch

from shardkeep._doctor.correctness import STORAGE_ADVICE, check_calls
from shardkeep._doctor.job import Job, StepFailed, Stopped, describe
from shardkeep._doctor.launch import Launch
from shardkeep._doctor.machines import check_versions, choose_gpus
from shardkeep._doctor.report import Report
from shardkeep._doctor.scratch import Scratch
from shardkeep._doctor.speed import check_speeds
from shardkeep._doctor.storage import check_access, check_features

_NETWORK_ADVICE = (
    "Set MASTER_ADDR to an address of rank 0 that all hosts reach (under srun also MASTER_PORT), "
    "and GLOO_SOCKET_IFNAME to that network's interface. If MPI is at fault, use torchrun."
)
_STOPPED_ADVICE = "The later checks did not run. Remove the cause, and run the doctor again."


def _check_all(job: Job, report: Report, scratch: Scratch, mpi: bool, size: int | None) -> None:
    report.progress("checking the versions and the path")
    check_versions(job, report)
    if not report.ok or not check_access(job, report, scratch):
        return
    check_features(job, report, scratch.folder)
    devices = [torch.device("cpu"), *choose_gpus(job, report)]

    def check_devices(suffix: str) -> None:
        for device in devices:
            # Each rank has another GPU, but all ranks' reports must name a check alike.
            label = (str(device) if job.size == 1 else device.type) + suffix
            report.progress(f"checking every bit: {label}")
            job.run(_make_current, device)
            check_calls(job, report, scratch.folder, device, label)

    # Shardkeep uses MPI only until torch.distributed is started, and a job may rely on either.
    if mpi:
        check_devices(", MPI")
    try:
        job.start_process_group()
    except StepFailed as error:
        report.add("torch.distributed", "failed", str(error), _NETWORK_ADVICE)
        return
    check_devices("")

    if size == 0 or not report.ok:
        report.add("speeds", "skipped", "--size is 0" if report.ok else "a check has failed")
        return
    try:
        job.run(_make_current, devices[-1])
        check_speeds(job, report, scratch.folder, devices[-1], size)
    except StepFailed as error:
        report.add("speeds", "failed", str(error), STORAGE_ADVICE)


def _make_current(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)


def _tidy(report: Report, scratch: Scratch) -> None:
    report.progress("removing what was written")
    try:
        scratch.remove()
    except Exception as error:
        report.add("cleanup", "failed", describe(error), f"Remove {scratch.folder} yourself.")


def examine(report: Report, launch: Launch, size: int | None) -> None:
    """Runs the checks on this rank, and shows the report."""
    try:
        job = Job(launch)
        name = job.share(f"shardkeep-doctor-{secrets.token_hex(8)}")[0]
    except Exception as error:
        report.add("ranks", "failed", f"the ranks cannot meet: {describe(error)}", _NETWORK_ADVICE)
        report.show()
        return
    scratch = Scratch(report.path, name)
    try:
        _check_all(job, report, scratch, launch.launcher == "mpirun", size)
    except Exception as error:
        if not isinstance(error, StepFailed | Stopped):
            job.abandon(describe(error))
        report.add("stopped", "failed", describe(error), _STOPPED_ADVICE)
    if scratch.is_made:
        _tidy(report, scratch)
    report.show()
    job.leave()
