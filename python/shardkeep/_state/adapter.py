"""Live objects as the engine takes them: the interface, and the random generators."""

from dataclasses import dataclass, field
from typing import Any

from shardkeep._extension import core

# A path from the object, a topic, and a plain value.
Note = tuple[tuple[Any, ...], str, Any]
# The topic of the note that names an object's class.
CLASS_TOPIC = "class"


class _Blank:
    """In a template: takes whatever was saved there, and stays if nothing was."""


BLANK = _Blank()


@dataclass
class Remarks:
    """The counterpart of Remarks and Verdict in dcp/stateful.h."""

    buffers: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    spare: list[tuple[Any, ...]] = field(default_factory=list)
    gathers_spare: bool = False
    takes_only_own: bool = False
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)


class Adapter:
    """The counterpart of Stateful in dcp/stateful.h, which has the contract."""

    is_scheduler = False

    def __init__(self) -> None:
        self.remarks = Remarks()

    def capture(self) -> Any:
        raise NotImplementedError

    def prepare(self, saved: core.Saved) -> Any:
        return self.capture()

    def restore(self, loaded: Any) -> None:
        raise NotImplementedError

    def stepped_parameters(self) -> list[Any]:
        return []
