"""Resumes a training run with Shardkeep and with torch, and compares the two.

`make(seed, mesh)` gives a `Training`. The two `check` functions run in pytest, and the rest on the
ranks of a job, which goes on living when a case fails.
"""

import datetime
import functools
import io
import itertools
import re
import traceback
import warnings
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
import torch.distributed as dist
from fingerprints import differences, fingerprint, whole
from torch.distributed.device_mesh import DeviceMesh

import shardkeep as sk

MATCHED = "matched"
PICKLED = "matched with allow_pickle"
UNINTERRUPTED = "matched the uninterrupted run, as torch does not"
WITH_OTHERS = "matched, and has the other ranks' state too"
REFUSED = "refused"
NO_RESUME = "torch cannot resume"
NO_TRAINING = "cannot train"
NO_SHARDS = "cannot train so"
FAILED = "FAILED"

# The training steps between one save and the next.
STEPS = 3
# How far a step on 3 ranks may end from that on 4, as a share of the step's length.
TOLERANCE = 0.05
# How long a rank waits in a collective for one that has raised an exception.
PATIENCE = datetime.timedelta(seconds=20)


@dataclass
class Outcome:
    kind: str
    reason: str = ""


@dataclass
class Saved:
    """What a rank knows of the first checkpoint, for a job of another size."""

    allow_pickle: bool = False
    state: dict = field(default_factory=dict)
    # The parameters at the save, and after one step of a run that has resumed from it.
    before: np.ndarray | None = None
    after: np.ndarray | None = None


class Stopped(Exception):
    """A part of a case has raised an exception on some rank."""

    def __init__(self, kind, reason):
        self.outcome = Outcome(kind, reason)


_mesh_numbers = itertools.count()


@functools.cache
def _mesh():
    """Returns a mesh with a fresh name: DTensor's caches tell meshes apart by name, not group."""
    group = dist.new_group(timeout=PATIENCE)
    return DeviceMesh.from_group(group, "cpu", mesh_dim_names=(f"dp{next(_mesh_numbers)}",))


def _gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _or_stop(kind, function, *args):
    """Calls a function. If it raises on any rank, every rank stops with that kind of outcome."""
    result = reason = None
    try:
        result = function(*args)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        if kind == FAILED:
            reason += f"\n{traceback.format_exc()}"
    reasons = _gathered(reason)
    if not any(reasons):
        return result
    if len(set(reasons)) > 1:
        # The ranks may have stopped in different collectives.
        _mesh.cache_clear()
    causes = [reason for reason in reasons if reason and "gloo" not in reason.splitlines()[0]]
    raise Stopped(kind if causes else FAILED, (causes or [*filter(None, reasons)])[0])


def _require(problem, title):
    """Fails the case on every rank if there is a problem on any."""
    for rank, found in enumerate(_gathered(problem)):
        if found:
            raise Stopped(FAILED, f"{title}, on rank {rank}:\n{found}")


def _state_dicts(run):
    return {key: part.state_dict() for key, part in run.state.items()}


def _parameters(run):
    return torch.cat([whole(p).double().flatten() for p in run.model.parameters()]).numpy()


def _train(run, generation):
    for step in range(generation * STEPS, (generation + 1) * STEPS):
        run.step(step)


def _observe(run, moment):
    """Fingerprints a run. An object that has no `state_dict` shows only in the parameters."""
    parts = {key: part for key, part in run.state.items() if hasattr(part, "state_dict")}
    state = {key: part.state_dict() for key, part in parts.items()}
    return fingerprint({"parameters": dict(run.model.named_parameters()), **state}, moment)


def _of_parameters(history):
    return {key: value for key, value in history.items() if "/'parameters'" in key}


def _history(make, generations, resume):
    """What a run holds after each resume and after the steps that follow it."""
    run = make(0)
    _train(run, 0)
    history = {}
    for generation in range(1, generations + 1):
        run = resume(run, generation)
        history |= _observe(run, f"resumed {generation}")
        _train(run, generation)
        history |= _observe(run, f"trained {generation}")
    return history


def _torch_file(run):
    file = io.BytesIO()
    torch.save(_state_dicts(run), file)
    file.seek(0)
    return file


def _resume_with_torch(make, run, generation):
    saved = torch.load(_torch_file(run), weights_only=False)
    fresh = make(generation)
    for key, part in fresh.state.items():
        part.load_state_dict(saved[key])
    return fresh


def _resume_with_shardkeep(make, folder, saved, run, generation):
    """Pickle is allowed only where Shardkeep asks for it, and torch needs it too."""
    path = folder / str(generation)
    before = _observe(run, "")
    try:
        sk.save(run.state, path, allow_pickle=saved.allow_pickle)
    except sk.Error as error:
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint
        if "allow_pickle" not in str(error) or not unsafe(_torch_file(run)):
            raise
        saved.allow_pickle = True
        sk.save(run.state, path, allow_pickle=True)
    changed = differences(_observe(run, ""), before)
    fresh = make(generation)
    sk.load(fresh.state, path, allow_pickle=saved.allow_pickle)
    assert not changed, f"the save changed the state:\n{changed}"
    return fresh


def _compare(make, folder, generations, saved, untrainable):
    straight = _or_stop(untrainable, _history, make, generations, lambda run, _: run)
    with_torch = functools.partial(_resume_with_torch, make)
    theirs = _or_stop(NO_RESUME, _history, make, generations, with_torch)
    with_shardkeep = functools.partial(_resume_with_shardkeep, make, folder, saved)
    ours = _or_stop(FAILED, _history, make, generations, with_shardkeep)

    lost = any(_gathered(_of_parameters(theirs) != _of_parameters(straight)))
    if any(_gathered(ours != theirs)):
        # To go on as if there had been no interruption is right even where torch does not.
        if all(_gathered(ours == straight)):
            return Outcome(UNINTERRUPTED, differences(ours, theirs))
        # An optimizer that shares its parameters out between the ranks gets the state of them all.
        if all(_gathered(theirs.items() <= ours.items())):
            return Outcome(WITH_OTHERS, differences(ours, theirs))
        _require(differences(ours, theirs), "it is not what torch's load gives")
    if lost:
        return Outcome(NO_RESUME, "its resumed run is not the uninterrupted one")
    return Outcome(PICKLED if saved.allow_pickle else MATCHED)


def _on_ranks(function):
    """Turns a stop into its outcome. Shardkeep may warn of copies that differ between ranks."""

    @functools.wraps(function)
    def guarded(*args):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*differ", sk.CheckpointWarning)
            try:
                return function(*args)
            except Stopped as stop:
                return stop.outcome, None

    return guarded


@_on_ranks
def resume_alone(make, folder):
    return _compare(make, folder, 2, Saved(), NO_TRAINING), None


@_on_ranks
def resume_sharded(make, folder):
    make = functools.partial(make, mesh=_mesh())
    saved = Saved()
    outcome = _compare(make, folder, 1, saved, NO_SHARDS)

    def describe():
        """Fills `saved` from a load, which `_compare` has shown to give the right state."""
        run = make(1)
        sk.load(run.state, folder / "1", allow_pickle=saved.allow_pickle)
        saved.state = fingerprint(_state_dicts(run), sharding=False)
        saved.before = _parameters(run)
        run.step(STEPS)
        saved.after = _parameters(run)

    _or_stop(FAILED, describe)
    return outcome, saved


def _is_close(got, wanted, start):
    return np.linalg.norm(got - wanted) <= TOLERANCE * np.linalg.norm(wanted - start)


def _load_or_refusal(run, path, allow_pickle):
    before = _observe(run, "")
    try:
        sk.load(run.state, path, allow_pickle=allow_pickle)
    except sk.Error as error:
        refusal = error
    else:
        return None
    assert re.search(rf"""['"]({"|".join(run.state)})[.'"]""", str(refusal)), "it names no key"
    assert not refusal.state_modified, "the refusal came after the state had changed"
    assert _observe(run, "") == before, "the refused load changed the state"
    return str(refusal)


@_on_ranks
def resume_resized(make, folder, by_rank):
    saved = by_rank[0]
    make = functools.partial(make, mesh=_mesh())
    run = _or_stop(NO_SHARDS, make, 1)
    if refusal := _or_stop(FAILED, _load_or_refusal, run, folder / "1", saved.allow_pickle):
        return Outcome(REFUSED, refusal), None
    state = _or_stop(FAILED, lambda: fingerprint(_state_dicts(run), sharding=False))
    problems = [differences(state, own.state) for own in by_rank]
    _require(max(problems), "the state is not the saved one")

    def step():
        run.step(STEPS)
        return _parameters(run)

    def from_the_start():
        fresh = make(0)
        start = _parameters(fresh)
        _train(fresh, 0)
        return start, _parameters(fresh)

    try:
        close = _is_close(_or_stop(FAILED, step), saved.after, saved.before)
        _require("" if close else "it is far from the step on 4 ranks", "the next step")
    except Stopped:
        # The optimizer is to blame only if it also goes another way without any checkpoint.
        start, reached = _or_stop(NO_SHARDS, from_the_start)
        if all(_gathered(_is_close(reached, saved.before, start))):
            raise
        return Outcome("matched in state, with steps that depend on the ranks"), None
    return Outcome(PICKLED if saved.allow_pickle else MATCHED), None


def _report(count, heading, outcome):
    count(heading, outcome.kind, outcome.reason.partition("\n")[0])
    if outcome.kind == FAILED:
        pytest.fail(f"{heading}: {outcome.reason}", pytrace=False)
    return outcome


def check_alone(jobs, count, title, make, folder):
    """Compares two saves and resumes in a row, in one process. Returns the outcome."""
    ((outcome, _),) = jobs(1).run(resume_alone, make, folder)
    return _report(count, f"{title}, one process", outcome)


def check_on_ranks(jobs, count, title, make, folder, under="FSDP2"):
    """Saves on 4 ranks, and resumes on the same 4 and then on 3. Returns the last outcome."""
    outcomes, saved = zip(*jobs(4).run(resume_sharded, make, folder), strict=True)
    outcome = _report(count, f"{title}, {under} on the same 4 ranks", outcomes[0])
    if saved[0] is None:
        return outcome
    (outcome, _), *_ = jobs(3).run(resume_resized, make, folder, saved)
    return _report(count, f"{title}, {under} from 4 ranks to 3", outcome)
