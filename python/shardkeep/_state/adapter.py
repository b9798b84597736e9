"""The interface of an adapter, which saves and loads one kind of live object.

A live object, such as a module or an optimizer, keeps its state inside itself. The classes in
`_adapters` implement this interface, and the extension calls them (python/binding/object.cc).
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shardkeep._extension import core

# A fact that is saved in the index, so that a load knows it before reading any data: (path from the
# object, topic, plain value). docs/format.md lists the topics.
Note = tuple[tuple[Any, ...], str, Any]
# The topic of the note that names an object's class.
CLASS_TOPIC = "class"


class _Blank:
    """The type of BLANK."""


# A placeholder in a template. The load replaces it with whatever was saved at its path, and leaves
# it in place if nothing was.
BLANK = _Blank()


@dataclass
class Remarks:
    """What an adapter tells the engine beside its state.

    The fields are those of Remarks and Verdict in dcp/stateful.h.
    """

    # Keys whose copies may differ harmlessly between ranks, as a module's buffers do.
    buffers: list[str] = field(default_factory=list)
    # Set by `capture`: the notes to save.
    notes: list[Note] = field(default_factory=list)
    # Set by `prepare`: paths of saved keys that the template lacks, to be loaded as well if no rank
    # wants them.
    spare: list[tuple[Any, ...]] = field(default_factory=list)
    # Whether `spare` also takes tensors that were saved sharded, as whole tensors.
    gathers_spare: bool = False
    # Whether to withhold the plain values that only other ranks of the same job saved.
    takes_only_own: bool = False
    # Set by `restore`: the keys that the object's own code found missing or unexpected.
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)


class Adapter:
    """Saves and loads one live object during one call. dcp/stateful.h has the full contract.

    A save calls `capture`. A load calls `prepare`, fills the template that it returns, and then
    calls `restore`. An exception from any of them fails the call on every rank.
    """

    # A run that takes a scheduler from its initial checkpoint goes on from that step.
    is_scheduler = False

    @cached_property
    def remarks(self) -> Remarks:
        return Remarks()

    def capture(self) -> Any:
        """Returns the tree to save. It should share the object's tensors, and not copy them."""
        raise NotImplementedError

    def prepare(self, saved: core.Saved) -> Any:
        """Returns the template: a tree like the saved one, whose tensors the load fills in place.

        The object must not change yet, because the load can still be refused.
        """
        return self.capture()

    def restore(self, loaded: Any) -> None:
        """Applies the filled template to the object, after every rank has read its data."""
        raise NotImplementedError

    def stepped_parameters(self) -> list[Any]:
        """For an optimizer: the parameters that only its step changes.

        A deferred save copies those, and the tensors from `capture`, after the call has returned.
        """
        return []
