"""A program in MSCCLang's manner: one is current, and free functions act on it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from contextlib import ExitStack, redirect_stdout
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum

from plait._util.garbage import no_collection
from plait.compiler.verifier import analyze
from plait.errors import VerificationError
from plait.language import Program, Schedule
from plait.language.schedule import MscclAttributes
from plait.language.tabulated import Tabulated
from plait.msccl.language.collectives import Collective
from plait.msccl.language.contents import Buffer
from plait.msccl.language.contracts import find_contract, has_one_array
from plait.msccl.language.references import Ref, origin, refuse
from plait.msccl.lowering import Options, lower_for_loaders
from plait.msccl.topologies import Topology
from plait.msccl.xml.loaders import find_loader
from plait.msccl.xml.parsing import MAX_CHUNKS, MAX_RANKS
from plait.msccl.xml.writing import find_protocol, to_xml


class ThreadblockPolicy(Enum):
    auto = "auto"
    manual = "manual"

    def __str__(self) -> str:
        return self.value


def _print_error(error: VerificationError) -> None:
    print(error, file=sys.stderr)


@dataclass
class Output:
    """Where programs' results go. `plait compile` has one of its own for its script."""

    dialect: str = "msccl"
    limits: bool = True
    write: Callable[[str], None] = print
    report: Callable[[VerificationError], None] = _print_error


OUTPUT: ContextVar[Output] = ContextVar("output")
_CURRENT: ContextVar[MSCCLProgram | None] = ContextVar("program", default=None)


class MSCCLProgram:
    """Within `with`, `chunk`, `Check` and `XML` are this program's.

    `check_xml` and `dependence_nop` change nothing: the schedule is always verified, and has nops
    wherever a step has several dependencies.
    """

    def __init__(
        self,
        name: str,
        topo: Topology,
        collective: Collective,
        instances: int,
        protocol: str = "Simple",
        threadblock_policy: ThreadblockPolicy = ThreadblockPolicy.auto,
        interleaved_replication: bool = True,
        instr_fusion: bool = True,
        check_xml: bool = True,
        dependence_nop: bool = False,
    ) -> None:
        self.name, self.topo, self.collective = str(name), topo, collective
        self.num_ranks, self.instances = topo.num_nodes(), instances
        self.protocol = find_protocol(protocol)
        self.threadblock_policy = ThreadblockPolicy(threadblock_policy)
        self.interleaved_replication, self.instr_fusion = interleaved_replication, instr_fusion
        # A custom collective need not have called its base's constructor.
        ranks = getattr(collective, "num_ranks", self.num_ranks)
        chunks = getattr(collective, "chunk_factor", 1)
        if ranks != self.num_ranks:
            refuse(f"the collective has {ranks} ranks, but {topo.name} has {self.num_ranks}")
        if instances < 1 or chunks < 1:
            refuse(f"instances and chunk_factor must be at least 1, not {instances} and {chunks}")
        if ranks > MAX_RANKS or ranks * chunks * instances > MAX_CHUNKS:
            refuse(f"the limits are {MAX_RANKS:,} ranks, and {MAX_CHUNKS:,} chunks on all together")
        with no_collection():
            self.buffers = collective.init_buffers()
        if not isinstance(self.buffers, list) or len(self.buffers) != ranks:
            refuse(f"init_buffers must return a list with a dict for each of the {ranks} ranks")
        self._origin = origin()
        self.is_manual = self.threadblock_policy is ThreadblockPolicy.manual
        self.traced = Program(Tabulated(ranks), self.name)  # Its contract comes when it is done.
        self._scratch: dict[Hashable, int] = {}
        self._lowered: tuple[object, Schedule | VerificationError] | None = None
        self._stack = ExitStack()

    def __enter__(self) -> MSCCLProgram:
        if current := _CURRENT.get():
            raise RuntimeError(f"{self.name} cannot begin within the program {current.name}")
        self._stack.callback(_CURRENT.reset, _CURRENT.set(self))
        self._stack.enter_context(no_collection())
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def check(self) -> bool:
        """Whether the schedule is right. If not, the reason goes to standard error."""
        is_right = self.is_proved()
        if is_right and (error := self._own_fault()):
            _output().report(error)
            is_right = False
        if is_right and (disagreement := analyze(self.lower()).values.disagreement):
            print(f"{origin()}: warning: in {self.name}, {disagreement}", file=sys.stderr)
        return is_right

    def lower(self, dialect: str | None = None, *, limits: bool | None = None) -> Schedule:
        """The verified schedule, which `algorithm=` takes too. Raises VerificationError."""
        room = find_loader(dialect or _output().dialect).room if _limits(limits) else None
        key = len(self.traced.operations), room
        if not self._lowered or self._lowered[0] != key:
            in_place = bool(self.collective.inplace)
            one_array = has_one_array(self.collective, self.buffers, self.traced)
            program = self.traced
            attributes = MscclAttributes(in_place, not in_place, self.protocol)
            program.collective = find_contract(self.collective, self.buffers, program, one_array)
            style = self.instances, self.interleaved_replication, self.instr_fusion
            try:
                options = Options(attributes, room, *style, one_array, keeps_channels=True)
                self._lowered = key, lower_for_loaders(program, options)
            except VerificationError as error:
                if str(error).startswith(f"{self.name} is wrong"):  # No one step is at fault.
                    error.args = (f"{self._origin}: {error}",)
                self._lowered = key, error
        if isinstance(result := self._lowered[1], VerificationError):
            raise result.with_traceback(None)
        return result

    def generate_xml(
        self,
        dialect: str | None = None,
        *,
        limits: bool | None = None,
        min_bytes: int | None = None,
        max_bytes: int | None = None,
    ) -> str:
        schedule = self.lower(dialect, limits=limits)
        try:
            error = self._own_fault()
        except AssertionError:  # That is how many a check fails.
            raise
        except Exception:  # A check that the script never calls need not work.
            error = None
        if error:
            raise error
        dialect, limits = dialect or _output().dialect, _limits(limits)
        return to_xml(schedule, dialect, min_bytes=min_bytes, max_bytes=max_bytes, limits=limits)

    def scratch_number(self, buffer: Hashable) -> int:
        """Scratch buffers are numbered in the order of their first use."""
        return self._scratch.setdefault(buffer, len(self._scratch))

    def _own_fault(self) -> VerificationError | None:
        """What a custom collective's `check` finds."""
        if type(self.collective).check is Collective.check:
            return None
        with redirect_stdout(sys.stderr):
            verdict: object = self.collective.check(self)
        problem = f"{origin()}: {self.name} fails {type(self.collective).__name__}.check"
        return None if verdict is None or verdict else VerificationError(problem, "result")

    def is_proved(self) -> bool:
        """As `check`, but without a custom collective's own check."""
        try:
            self.lower()
        except VerificationError as error:
            _output().report(error)
            return False
        return True


def _output() -> Output:
    return OUTPUT.get(Output())


def _limits(given: bool | None) -> bool:
    return _output().limits if given is None else given


def _current() -> MSCCLProgram:
    if not (program := _CURRENT.get()):
        raise RuntimeError("this call belongs within `with MSCCLProgram(...):`")
    return program


def chunk(rank: int, buffer: Buffer | Hashable, index: int, size: int = 1) -> Ref | None:
    """Refer to `size` chunks. It is None if the first of them holds nothing yet."""
    found = Ref(rank, buffer, index, size, _CURRENT.get() or _current())
    return found if found.is_written() else None


def Check() -> bool:
    """Prove the program's schedule right: its result, and freedom from races and deadlock."""
    return _current().check()


def XML(
    dialect: str | None = None,
    *,
    limits: bool | None = None,
    min_bytes: int | None = None,
    max_bytes: int | None = None,
) -> None:
    """Print the verified schedule, by default in the dialect "msccl" and within its limits."""
    text = _current().generate_xml(dialect, limits=limits, min_bytes=min_bytes, max_bytes=max_bytes)
    _output().write(text)


def Print() -> None:
    """Print the operations so far."""
    print(*_current().traced.operations, sep="\n")
