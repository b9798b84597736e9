"""What the doctor has found, and its printing. Every check adds to the one `Report`."""

import json
import sys
import textwrap
import time
from typing import Any, Literal, TextIO

from shardkeep._doctor.launch import Launch

Status = Literal["ok", "skipped", "advice", "failed"]


def in_units(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def by_ranks(texts: list[str]) -> str:
    """Joins the ranks' texts, each distinct one once, with its ranks. Leaves out empty texts."""
    if len(set(texts)) == 1:
        return texts[0]
    parts = []
    for text in [text for text in dict.fromkeys(texts) if text][:4]:
        ranks = [str(rank) for rank, own in enumerate(texts) if own == text]
        more = f" and {len(ranks) - 4} more" if len(ranks) > 4 else ""
        parts.append(f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks[:4])}{more}: {text}")
    return "; ".join(parts)


class Report:
    def __init__(self, path: str, launch: Launch, stdout: TextIO, as_json: bool) -> None:
        self.path = path
        self.checks: list[dict[str, str]] = []
        self.speeds: list[dict[str, Any]] = []
        self._launch, self._stdout, self._as_json = launch, stdout, as_json
        self._start = time.monotonic()

    @property
    def ok(self) -> bool:
        return not self._having("failed")

    def add(self, name: str, status: Status, detail: str, advice: str = "") -> None:
        self.checks.append({"name": name, "status": status, "detail": detail, "advice": advice})

    def progress(self, doing: str) -> None:
        if self._launch.rank == 0:
            sys.stderr.write(f"[{time.monotonic() - self._start:5.1f} s] {doing}\n")

    def show(self) -> None:
        """Prints the report on rank 0, and the first failure on the other ranks."""
        if self._launch.rank == 0:
            print(self._json() if self._as_json else self._text(), file=self._stdout, flush=True)
        elif failed := self._having("failed"):
            name, detail = failed[0]["name"], failed[0]["detail"]
            sys.stderr.write(f"shardkeep doctor, rank {self._launch.rank}: {name}: {detail}\n")

    def _having(self, status: Status) -> list[dict[str, str]]:
        return [check for check in self.checks if check["status"] == status]

    def _verdict(self) -> str:
        if failed := len(self._having("failed")):
            return f"{failed} check{'s' * (failed > 1)} failed."
        return f"Shardkeep is right here{', with advice' if self._having('advice') else ''}."

    def _json(self) -> str:
        whole = {"ok": self.ok, "verdict": self._verdict(), "path": self.path}
        whole |= {"launcher": self._launch.launcher, "ranks": self._launch.size}
        return json.dumps(whole | {"checks": self.checks, "speeds": self.speeds}, indent=2)

    def _text(self) -> str:
        width = max(len(check["name"]) for check in self.checks)
        lines = [f"{c['status']:8} {c['name']:{width}}  {c['detail']}" for c in self.checks]
        if self.speeds:
            lines += ["", f"{'':27}{'seconds':>9}{'GiB/s':>8}  Shardkeep's speed as a multiple"]
        for s in self.speeds:
            rate = s["bytes"] / s["seconds"] / 2**30
            ratio = "" if s["by"] == "Shardkeep" else f"{s['ratio']:6.2f}  {s['settings']}"
            lines.append(f"{s['case']:11}{s['by']:16}{s['seconds']:9.3f}{rate:8.2f}{ratio}")
        lines += ["", f"Verdict: {self._verdict()}"]
        names_by_advice: dict[str, list[str]] = {}
        for check in self._having("failed") + self._having("advice"):
            names_by_advice.setdefault(check["advice"], []).append(check["name"])
        for advice, names in names_by_advice.items():
            text = f"- {'; '.join(names)}: {advice}"
            lines += textwrap.wrap(text, 100, subsequent_indent="  ", break_on_hyphens=False)
        return "\n".join(line.rstrip() for line in lines)
