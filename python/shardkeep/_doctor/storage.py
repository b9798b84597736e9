"""Checks that all ranks share PATH, and what its file system supports. `examine` calls it."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import shardkeep as sk
from shardkeep._doctor import bare_disk
from shardkeep._doctor.job import Job, StepFailed
from shardkeep._doctor.report import Report, by_ranks, in_units
from shardkeep._doctor.scratch import Scratch, is_url

_LITTLE_ROOM = 1 << 30


def check_access(job: Job, report: Report, scratch: Scratch) -> bool:
    """Makes the doctor's folder, and says whether every rank can use it."""
    marker = f"{scratch.folder}/marker"

    def write() -> None:
        if job.rank == 0:
            scratch.make()
            sk.save({"path": marker}, marker, group=sk.ALONE)

    def read() -> None:
        if sk.read(marker)["path"] != marker:
            raise StepFailed("PATH is spelled otherwise than on rank 0")

    try:
        job.run(write)
    except StepFailed as error:
        advice = "Give a folder or a bucket that you may write to, or supply what the error names."
        report.add("writable", "failed", str(error), advice)
        return False
    report.add("writable", "ok", report.path)
    if job.size > 1:
        try:
            job.run(read)
        except StepFailed as error:
            advice = "Give all ranks one absolute path on a file system that they share, or a URL."
            report.add("shared", "failed", f"rank 0's files cannot be read: {error}", advice)
            return False
        report.add("shared", "ok", "all ranks read what rank 0 wrote")
    return True


def _direct_io(file: Path, _other: Path) -> None:
    for write in True, False:
        bare_disk.transfer(str(file), 4096, write=write, direct=True, threads=1)


def _rename_without_replacing(file: Path, other: Path) -> None:
    bare_disk.rename(file, other, bare_disk.RENAME_NOREPLACE)
    file.touch()
    try:
        bare_disk.rename(file, other, bare_disk.RENAME_NOREPLACE)
    except FileExistsError:
        return
    raise OSError("the rename replaced a file")


def _swap(file: Path, other: Path) -> None:
    other.touch()
    bare_disk.rename(file, other, bare_disk.RENAME_EXCHANGE)


_NO_RACES = "Never let two jobs save to the same new path at once: both could report success."
# Each feature's probe, which gets an existing file and a free name, and the advice if it fails.
_FEATURES: dict[str, tuple[Callable[[Path, Path], None], str]] = {
    "direct I/O": (_direct_io, "Saves will pass through the page cache. Leave memory free for it."),
    "rename without replacing": (_rename_without_replacing, _NO_RACES),
    "hard links": (os.link, _NO_RACES),
    "symbolic links": (os.symlink, "A run will have no link `latest`. Name the run's folder."),
    "swap of two names": (_swap, "Export to a new folder each time, instead of overwriting one."),
}


def _probe(own: Path) -> dict[str, str]:
    """Returns why each feature is missing, or an empty text."""
    own.mkdir()
    lacks = dict.fromkeys(_FEATURES, "")
    for i, (name, (probe, _)) in enumerate(_FEATURES.items()):
        (own / f"{i}").touch()
        try:
            probe(own / f"{i}", own / f"{i}.other")
        except OSError as error:
            lacks[name] = f"no: {error.strerror or error}"
    return lacks


def check_features(job: Job, report: Report, folder: str) -> None:
    """Probes on every rank, since hosts may mount one file system with different options."""
    if is_url(folder):
        report.add("file system", "skipped", "a URL has no direct I/O, rename, links or free space")
        return
    found = job.share(job.run(_probe, Path(folder, f"rank-{job.rank}")))
    lacks = {name: by_ranks([one[name] for one in found]) for name in _FEATURES}
    commit_is_exclusive = not (lacks["rename without replacing"] and lacks["hard links"])
    for name, (_, advice) in _FEATURES.items():
        if not lacks[name]:
            report.add(name, "ok", "yes")
        elif advice is _NO_RACES and commit_is_exclusive:
            report.add(name, "ok", f"{lacks[name]}. Shardkeep does not need it here")
        else:
            report.add(name, "advice", lacks[name], advice)
    free = min(job.share(job.run(shutil.disk_usage, folder).free))
    if free < _LITTLE_ROOM:
        report.add("free space", "advice", in_units(free), "Make room for two checkpoints.")
    else:
        report.add("free space", "ok", in_units(free))
