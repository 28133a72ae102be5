"""Write one rank's sweeps for a composition. They have no lanes yet, and are not yet proved."""

from collections import Counter, defaultdict
from itertools import count

from plait.compiler.duties import duties_of
from plait.language.bundles import Bundle
from plait.language.collectives import AllToAll
from plait.language.composition import Addition, Composition, Phase
from plait.language.places import SCRATCH, Place
from plait.language.schedule import Form, Wire
from plait.language.sweeps import GIVEN, MADE, Column, Duty, Operand, Peers, Store, Sweep

_QUANTIZES = Form((False,), True)


def write_sweeps(composition: Composition) -> list[Sweep]:
    writer = _Writer(composition)
    for stage in composition.sequence():
        if isinstance(stage, Phase):
            writer.run(duties_of(composition, stage))
        elif isinstance(stage, Addition):
            writer.add_inputs(stage)
        else:
            writer.exchange()
    writer.deliver()
    return writer.without_dead_stores()


class _Writer:
    """A converted value is kept in a spare store, its *twin*.

    The output has only the dequantized value, and quantizing that again would give other bits.
    """

    def __init__(self, whole: Composition) -> None:
        self._whole = whole
        self._sweeps: list[Sweep] = []
        self._loops = count()
        spares = map(Store, count(MADE.number + 1))
        self._spares: dict[object, Store] = defaultdict(lambda: next(spares))
        self._twins: dict[int, list[Bundle]] = defaultdict(list)  # What each value's twin has.
        self._made: list[Bundle] = []  # A rank on no rail gets even its own chunks back.
        self._arrived: list[Bundle] = []  # Results, in any store.
        self._undelivered: list[Bundle] = []  # Those that are in their twin alone.

    def exchange(self) -> None:
        whole, own = self._whole, 1 << self._whole.rank
        others, peers = whole.everyone ^ own, (Peers(0),)
        converts = whole.conversions.inputs if whole.addition else whole.conversions.results
        if others:
            self._add(Bundle(own, others), (GIVEN,), peers, Form((False,), converts))
            coming = Bundle(others, own)
            targets = self._keep(coming, 0, converts)
            self._add(coming, peers, targets, Form((converts,), converts))

    def add_inputs(self, addition: Addition) -> None:
        whole = self._whole
        if column := addition.column(whole.rank):
            results, inputs, *_ = whole.conversions
            bundle = Bundle(1 << whole.rank, column)
            sources = (Column(self._exact(bundle, 0), self._spares[0] if inputs else MADE),)
            targets = self._keep(bundle, whole.finished, results)
            # The form has the rank's own input first, and then that of any other.
            self._add(bundle, sources, targets, Form((False, inputs), results), completes=True)

    def run(self, duties: list[Duty]) -> None:
        on_the_way = self._quantize_operands(duties)
        loop = next(self._loops)
        for duty in duties:
            bundle, form = duty.bundle, _QUANTIZES if duty in on_the_way else duty.form
            sources: list[Operand] = []
            for source, value, converted in zip(
                duty.sources, duty.values, form.sources, strict=True
            ):
                if isinstance(source, Wire):
                    sources.append(source)
                elif source.buffer is SCRATCH:
                    sources.append(self._spares[loop, source, value])
                else:
                    sources.append(self._spares[value] if converted else self._exact(bundle, value))
            targets: list[Operand] = []
            for target in duty.targets:
                if isinstance(target, Wire):
                    targets.append(target)
                elif isinstance(target, Place) and target.buffer is SCRATCH:
                    targets.append(self._spares[loop, target, duty.result])
                else:
                    targets += self._keep(bundle, duty.result, form.result)
            completes = len(sources) > 1 and duty.result == self._whole.finished
            self._sweeps.append(Sweep(loop, bundle, (*sources,), (*targets,), form, completes))

    def deliver(self) -> None:
        """Fill what is left of the output. What others get quantized, its owner must too."""
        whole = self._whole
        for bundle in self._undelivered:
            if own := bundle.within(whole.output):
                self._add(own, (self._spares[whole.finished],), (MADE,), Form((True,), True))
        if whole.unsummed == whole.finished and (own := whole.input.within(whole.output)):
            converts = whole.conversions.results and not isinstance(whole.collective, AllToAll)
            for bundle in own.without(self._arrived):
                self._add(bundle, (GIVEN,), (MADE,), Form((False,), converts))

    def without_dead_stores(self) -> list[Sweep]:
        """A result that is in the output needs its twin only if that is read."""
        twin = self._spares.get(self._whole.finished)
        reads = [each.bundle for each in self._sweeps if twin in each.sources]
        return [
            each._replace(targets=tuple(target for target in each.targets if target != twin))
            if {MADE, twin} <= set(each.targets) and not any(map(each.bundle.within, reads))
            else each
            for each in self._sweeps
        ]

    def _quantize_operands(self, duties: list[Duty]) -> list[Duty]:
        """Fill the twins that a phase starts from, but return the sends that can do without."""
        wanted: dict[tuple[Bundle, int], Duty] = {}
        uses: Counter[tuple[Bundle, int]] = Counter()
        made: set[tuple[Bundle, int]] = set()
        for duty in duties if any(any(each.form.sources) for each in duties) else ():
            for source, value, converted in zip(
                duty.sources, duty.values, duty.form.sources, strict=True
            ):
                key = duty.bundle, value
                if converted and isinstance(source, Place) and key not in made:
                    wanted[key] = duty
                    uses[key] += 1
            if any(isinstance(target, Place) for target in duty.targets):
                made.add((duty.bundle, duty.result))
        on_the_way = []
        for (bundle, value), duty in wanted.items():
            missing = bundle.without(self._twins[value])
            only_sends = len(duty.sources) == 1 and all(isinstance(t, Wire) for t in duty.targets)
            if missing == [bundle] and only_sends and uses[bundle, value] == 1:
                on_the_way.append(duty)
                continue
            for each in missing:
                self._add(each, (self._exact(each, value),), (self._spares[value],), _QUANTIZES)
            self._twins[value] += missing
        return on_the_way

    def _exact(self, bundle: Bundle, value: int) -> Store:
        own = bundle.within(self._whole.input) if value == self._whole.unsummed else None
        return GIVEN if own and own.without(self._made) else MADE

    def _keep(self, bundle: Bundle, value: int, converted: bool) -> tuple[Store, ...]:
        """The targets that keep a value on this rank."""
        if value == self._whole.finished:
            self._arrived.append(bundle)
        if not converted:
            self._made.append(bundle)
            return (MADE,)
        self._twins[value].append(bundle)
        if value == self._whole.finished:
            if bundle.within(self._whole.output) == bundle:
                return MADE, self._spares[value]
            self._undelivered.append(bundle)
        return (self._spares[value],)

    def _add(
        self,
        bundle: Bundle,
        sources: tuple[Operand, ...],
        targets: tuple[Operand, ...],
        form: Form,
        completes: bool = False,
    ) -> None:
        self._sweeps.append(Sweep(next(self._loops), bundle, sources, targets, form, completes))
