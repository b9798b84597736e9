"""Reports the ranks' versions, cores and GPUs, and chooses the devices. `examine` calls it."""

import os
import platform
from typing import Any

import torch

import shardkeep as sk
from shardkeep._doctor.job import Job
from shardkeep._doctor.report import Report, by_ranks


def _usable_gpus() -> int:
    return int(torch.cuda.device_count()) if torch.cuda.is_available() else 0


def _versions() -> dict[str, str]:
    gpus = [torch.cuda.get_device_name(i) for i in range(_usable_gpus())]
    has_nccl = gpus and torch.distributed.is_nccl_available()
    return {
        "Shardkeep": sk.__version__,
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "CUDA": torch.version.cuda or "none",
        "NCCL": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else "none",
        "GPUs": ", ".join(f"{gpus.count(name)} x {name}" for name in sorted(set(gpus))) or "none",
    }


def check_versions(job: Job, report: Report) -> None:
    versions = job.share(job.run(_versions))
    for name in versions[0]:
        found = [one[name] for one in versions]
        if len(set(found)) == 1:
            report.add(name, "ok", found[0] + " on all ranks" * (job.size > 1))
        elif name == "Shardkeep":
            report.add(name, "failed", by_ranks(found), "Install one release on all machines.")
        else:
            report.add(name, "advice", by_ranks(found), "Give all ranks the same, if you can.")

    cores = min(job.share(len(os.sched_getaffinity(0))))
    detail = f"{job.size} on {job.hosts} host{'s' * (job.hosts > 1)}, with {cores} or more cores"
    if cores == 1:
        advice = "A rank's threads share one core. Give it more, or pass mpirun --bind-to none."
        report.add("ranks", "advice", detail, advice)
    else:
        report.add("ranks", "ok", detail)


def choose_gpus(job: Job, report: Report) -> list[Any]:
    """Returns every GPU in a job of one rank, and otherwise this rank's GPU if all have one."""
    count = job.run(_usable_gpus)
    counts, drivers = job.share(count), job.share(os.path.exists("/dev/nvidiactl"))
    if not all(counts):
        if any(counts) or any(drivers):
            detail = by_ranks(["" if one else "torch can use no GPU" for one in counts])
            advice = "Check CUDA_VISIBLE_DEVICES, and that torch's CUDA build suits the driver."
            report.add("GPU checks", "advice", detail, advice)
        else:
            report.add("GPU checks", "skipped", "there is no GPU")
        return []
    if job.size == 1:
        report.add("NCCL transfers", "skipped", "they need several ranks")
        return [torch.device("cuda", i) for i in range(count)]
    own = torch.device("cuda", job.local_rank % count)
    uuid = job.run(lambda: str(torch.cuda.get_device_properties(own).uuid))
    if len(set(job.share(uuid))) < job.size:
        advice = "Start at most one rank for each GPU, or transfers pass through host memory."
        report.add("NCCL transfers", "advice", "not checked, since ranks share a GPU", advice)
    else:
        report.add("NCCL transfers", "ok", "each rank has its own GPU, as NCCL requires")
    return [own]
