"""All that Plait needs of torchft and cannot get from its public interface."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

if not find_spec("torchft"):
    raise ModuleNotFoundError("plait.torchft needs torchft: pip install torchft", name="torchft")

from torch._C._distributed_c10d import Store as Store  # Only this name of it has a type.
from torch.distributed import ProcessGroup, Work
from torchft.process_group import ProcessGroupWrapper


def _missing_hooks() -> list[str]:
    """torchft's nightly builds are numbered by date, so a version would not tell."""
    hooks = ("_create_pg", "_wrap_work", "_run_context")
    missing = [name for name in hooks if not hasattr(ProcessGroupWrapper, name)]
    if "errored" not in inspect.signature(ProcessGroupWrapper.abort).parameters:
        missing.append("abort(errored=)")
    return missing


if _missing := _missing_hooks():
    raise ImportError(
        "plait.torchft cannot use this version of torchft, whose ProcessGroupWrapper lacks "
        f"{', '.join(_missing)}. It works with torchft 0.2.0",
        name="torchft",
    )


class HookedWrapper(ProcessGroupWrapper):  # type: ignore[misc]
    """torchft's reconfigurable group, with its private hooks under names of Plait's own."""

    def create_group(self, store: Store, rank: int, size: int) -> ProcessGroup:
        """Make the group of a new configuration. The old one has had `abort(errored=False)`."""
        raise NotImplementedError

    def note_call(self, work: Work) -> None:
        raise NotImplementedError

    def note_refusal(self, error: Exception) -> None:
        """A call has raised `error` instead of starting."""
        raise NotImplementedError

    def _create_pg(self, store: Store, rank: int, world_size: int) -> ProcessGroup:
        return self.create_group(store, rank, world_size)

    def _wrap_work(self, work: Work | None, opts: object) -> Work | None:
        if work is not None:  # A blocking call may have none.
            self.note_call(work)
        return work

    @contextmanager
    def _run_context(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.note_refusal(error)
            raise
