"""Run a rank's sweeps on symbols, a bundle at a time, against what its phases ask of it.

Each message must be the one that the phase's proved schedule has in its place, with the value that
its receiver expects. The rank must end with what the job's contract says.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from enum import Enum
from typing import NamedTuple, NoReturn

from plait.compiler.verifier.phases import fail
from plait.language.bundles import Bundle
from plait.language.collectives import AllToAll
from plait.language.composition import Addition, Composition, Phase
from plait.language.places import Place
from plait.language.schedule import Wire
from plait.language.sweeps import GIVEN, MADE, Column, Duty, Operand, Peers, Store, Sweep


class _State(Enum):
    INPUT = 0  # Exact, and still in the caller's input.
    EXACT = 1
    CONVERTED = 2  # Quantized or widened.
    DEQUANTIZED = 3
    SPENT = 4  # Added into a sum. Using it again could finish a chunk twice, with other bits.


class _Holding(NamedTuple):
    bundle: Bundle
    value: int  # As in a `Duty`.
    state: _State


def check_sweeps(
    whole: Composition, sweeps: list[Sweep], duties_of: Callable[[Composition, Phase], list[Duty]]
) -> None:
    run = _Run(whole, sweeps)
    for stage in whole.sequence():
        if isinstance(stage, Phase):
            run.phase(stage, duties_of(whole, stage))
        elif isinstance(stage, Addition):
            run.addition(stage)
        else:
            run.exchange()
    run.finish()


class _Run:
    def __init__(self, whole: Composition, sweeps: list[Sweep]) -> None:
        self._whole, self._left = whole, sweeps[::-1]
        self._sweep: Sweep | None = None
        # The latest last. The input is in MADE too, since in place a write there replaces it.
        self._held: dict[Store, list[_Holding]] = defaultdict(list)
        self._held[MADE].append(_Holding(whole.input, whole.unsummed, _State.INPUT))
        self._delivered: list[Bundle] = []  # Copied from the input to the output.

    def phase(self, phase: Phase, duties: list[Duty]) -> None:
        self._convert_locally()
        loop = self._left[-1].loop if self._left else None
        for duty in duties:
            sweep = self._take(duty.bundle)
            if sweep.loop != loop:
                self._fail("the steps of a phase must take turns in one loop", "deadlock")
            self._perform(sweep, duty)
        if duties and self._left and self._left[-1].loop == loop:
            self._fail("its loop has a sweep that the phase lacks", "deadlock")
        if phase.reduces:
            self._spend(duties, phase.contributors[phase.group.index(self._whole.rank)])

    def exchange(self) -> None:
        whole, own = self._whole, 1 << self._whole.rank
        converts = whole.conversions.inputs if whole.addition else whole.conversions.results
        if not (others := whole.everyone ^ own):
            return
        send = self._take(Bundle(own, others))
        if send.targets != (Peers(0),) or send.form != ((False,), converts) or send.completes:
            self._fail("it must send each peer its chunk")
        self._read_all(send, [0])
        receive = self._take(Bundle(others, own))
        if receive.sources != (Peers(0),) or receive.form != ((converts,), converts):
            self._fail("it must receive each peer's chunk")
        self._write(receive, receive.targets, 0)

    def addition(self, addition: Addition) -> None:
        whole, own = self._whole, 1 << self._whole.rank
        results, inputs, *_ = whole.conversions
        if column := addition.column(whole.rank):
            sweep = self._take(Bundle(own, column))
            source, *more = sweep.sources
            if more or not isinstance(source, Column) or sweep.form != ((False, inputs), results):
                self._fail("it must add all ranks' inputs")
            self._read(source.own, sweep.bundle, 0, False)
            self._read(source.others, Bundle(whole.everyone ^ own, column), 0, inputs)
            self._write(sweep, sweep.targets, whole.finished, adds=True)

    def finish(self) -> None:
        whole = self._whole
        self._convert_locally()
        if self._left:
            self._sweep = self._left[-1]
            self._fail("no phase has this sweep", "malformed")
        self._sweep = None
        for bundle, value, state in self._versions(MADE, whole.output):
            if value != whole.finished:
                self._fail("it ends without every contribution")
            # In an all-to-all, no other rank has the rank's own block to compare bits with.
            stays = isinstance(whole.collective, AllToAll) and state is _State.INPUT
            if state is _State.INPUT and bundle.without(self._delivered):
                self._fail("it does not copy its own chunks to the output")
            if (state is _State.DEQUANTIZED) != (whole.conversions.results and not stays):
                self._fail("it ends with other bits than its peers", "precision")

    def _take(self, bundle: Bundle) -> Sweep:
        self._sweep = self._left.pop() if self._left else None
        if not self._sweep or self._sweep.bundle != bundle:
            self._fail("the next sweep is not on the chunks that its peers expect")
        return self._sweep

    def _perform(self, sweep: Sweep, duty: Duty) -> None:
        wires = [None if isinstance(each, Store) else each for each in sweep.sources]
        sent = [each for each in sweep.targets if not isinstance(each, Store)]
        if wires != [None if isinstance(each, Place) else each for each in duty.sources]:
            self._fail("it does not receive what its peers send", "deadlock")
        if sent != [each for each in duty.targets if isinstance(each, Wire)]:
            self._fail("it does not send what its peers wait for", "deadlock")
        # Quantizing is a function, so a step may do it to a lone operand that is exact.
        on_the_way = wires == [None] and sweep.form == ((False,), True) and duty.form.result
        if sweep.form != duty.form and not on_the_way:
            self._fail("it converts other values than its peers expect", "precision")
        self._read_all(sweep, duty.values)
        stores = tuple([each for each in sweep.targets if isinstance(each, Store)])
        self._write(sweep, stores, duty.result, adds=len(wires) > 1)

    def _convert_locally(self) -> None:
        """Between stages, a rank may copy values, with or without a conversion."""
        while self._left and _is_local_copy(sweep := self._left[-1]):
            self._sweep, source = self._left.pop(), sweep.sources[0]
            assert isinstance(source, Store)
            value = next(self._versions(max(source, MADE), sweep.bundle)).value
            self._read_all(sweep, [value])
            if not sweep.only_delivers:
                self._write(sweep, sweep.targets, value)
            elif sweep.bundle.without([self._whole.input]) or sweep.completes:
                self._fail("it copies a chunk to itself", "malformed")
            else:
                self._delivered.append(sweep.bundle)

    def _spend(self, duties: list[Duty], brought: int) -> None:
        """What the rank has brought to a sum is gone, in every store."""
        used = {duty.bundle for duty in duties}
        for store, held in self._held.items():
            for bundle in used if any(each.value == brought for each in held) else ():
                held += [
                    each._replace(state=_State.SPENT)
                    for each in self._versions(store, bundle, must_cover=False)
                    if each.value == brought
                ]

    def _read_all(self, sweep: Sweep, values: tuple[int, ...] | list[int]) -> None:
        if not len(sweep.sources) == len(values) == len(sweep.form.sources):
            self._fail("it has the wrong number of sources", "malformed")
        for source, value, converted in zip(sweep.sources, values, sweep.form.sources, strict=True):
            if isinstance(source, Store):
                self._read(source, sweep.bundle, value, converted)
            elif not isinstance(source, Wire) or sweep.has_peers:
                self._fail("it has the wrong kind of source", "malformed")

    def _read(self, store: Store, bundle: Bundle, value: int, converted: bool) -> None:
        for chunks, found, state in self._versions(max(store, MADE), bundle):
            wanted = _State.CONVERTED if converted else _State.EXACT
            if store == GIVEN and not converted and chunks.within(self._whole.input):
                wanted = _State.INPUT
            if found != value or state is not wanted:
                self._fail(f"{store} does not hold the value that it is to use")

    def _write(
        self, sweep: Sweep, stores: tuple[Operand, ...], value: int, adds: bool = False
    ) -> None:
        whole, bundle = self._whole, sweep.bundle
        if sweep.completes != (adds and value == whole.finished):
            self._fail("an average must be divided where its sum is finished, and only there")
        if any(sweep.form.sources) and not (adds or sweep.form.result):
            self._fail("it takes a converted value for an exact one", "precision")
        for store in stores:
            if not isinstance(store, Store) or store == GIVEN:
                self._fail("it writes the input, or sends what no peer expects", "input")
            state = _State.CONVERTED if sweep.form.result else _State.EXACT
            if sweep.form.result and store == MADE:
                state = _State.DEQUANTIZED
                if bundle.without([whole.output]):
                    self._fail("only the output can take a dequantized value", "precision")
            elif store != MADE and store in sweep.sources:
                self._fail("it converts scratch in place, which may change its layout", "malformed")
            self._held[store].append(_Holding(bundle, value, state))

    def _versions(
        self, store: Store, bundle: Bundle, must_cover: bool = True
    ) -> Iterator[_Holding]:
        """The latest version of each chunk of the bundle."""
        left, columns = bundle.without(()), bundle.columns
        for holding in reversed(self._held[store]):
            if not left:
                return
            if holding.bundle.columns & columns:
                if holding.bundle == bundle and left == [bundle]:
                    yield holding
                    return
                for each in left:
                    if shared := each.within(holding.bundle):
                        yield _Holding(shared, holding.value, holding.state)
                left = [rest for each in left for rest in each.without([holding.bundle])]
        if left and must_cover:
            self._fail("it is to pass on or end with chunks that it does not hold", "unwritten")

    def _fail(self, problem: str, fault: str = "result") -> NoReturn:
        fail(self._whole, problem + (f"\n  {self._sweep}" if self._sweep else ""), fault)


def _is_local_copy(sweep: Sweep) -> bool:
    operands = sweep.sources + sweep.targets
    return len(sweep.sources) == 1 and all(isinstance(each, Store) for each in operands)
