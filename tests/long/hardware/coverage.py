"""Which calls the values stage makes."""

from itertools import cycle

from plait.language.collectives import COLLECTIVES, max_blocks
from plait.planner.choice import LENGTHS
from tests.long.hardware.cases import Case, candidates_of
from tests.long.hardware.dynamic_counts import ROW_ELEMENTS

# Each of these costs a kernel for each protocol. The GPU tests have all types and operators.
REDUCED = [("float32", "sum"), ("bfloat16", "sum"), ("float16", "avg"), ("int32", "sum")]
REDUCED += [("float64", "max"), ("uint8", "bxor")]
MOVED = [("float32", "sum"), ("bfloat16", "sum"), ("uint8", "sum")]
PRECISIONS = [("fp8", "bfloat16"), ("int8", "float32"), ("bf16", "float32")]

WITH_COUNTS = ("all_gather", "gather", "reduce_scatter", "scatter", "all_to_all")

# (in place, misaligned and odd)
_LAYOUTS = [(False, False), (False, True), (True, False), (True, True)]


class Coverage:
    """Cases for one number of ranks, whose larger arrays have up to `largest` bytes."""

    def __init__(self, rng, ranks, largest, multiprocessors):
        self._rng, self._ranks, self._largest = rng, ranks, largest
        self._multiprocessors = multiprocessors
        self._root = rng.randrange(ranks)

    def kinds(self):
        return {
            "choices": [case for name in COLLECTIVES for case in self._choices(name)],
            "runners-up": [case for name in COLLECTIVES for case in self._runners_up(name)],
            "counts": list(self._counted()),
            "precisions": list(self._precisions()),
            "dynamic": list(self._dynamic()),
        }

    def random_call(self):
        """Mostly short ones, in which ranks run furthest ahead of each other."""
        rng = self._rng
        name = rng.choice([*COLLECTIVES, "all_reduce", "all_reduce"])
        longest = min(self._longest(name), rng.choice([1 << 12, 1 << 16, 1 << 20]))
        return self._case(name, int(longest ** rng.uniform(0.3, 1)), rng.choice(_LAYOUTS))

    def _longest(self, name):
        return self._largest // max_blocks(COLLECTIVES[name](self._ranks))

    def _case(self, name, block_bytes, layout, kind=None):
        """With up to `block_bytes` in a block, and nearly so many."""
        case = Case(name, self._ranks, 0, root=self._root if COLLECTIVES[name].has_root else 0)
        dtype, op = kind or self._rng.choice(REDUCED if case.reduces else MOVED)
        case = case._replace(dtype=dtype, op=op, in_place=layout[0], misaligned=layout[1])
        elements = block_bytes // case.itemsize
        return case._replace(elements=max(elements - 1, 1) | 1 if layout[1] else elements)

    def _choices(self, name):
        """Every choice at the first and last length that it is made for, in every layout."""
        lengths = [length for length in LENGTHS if length <= self._longest(name)]
        for kind in REDUCED[:2]:  # The planner treats floats of 16 bits differently.
            ranges = {}
            for length in lengths:
                case = self._case(name, length, _LAYOUTS[0], kind)
                candidate, _ = candidates_of(case, self._multiprocessors)[0]
                ranges.setdefault(
                    (candidate.schedule.name, candidate.protocol, candidate.lanes), []
                ).append(length)
            for first, *rest in ranges.values():
                for length in [first, *rest[-1:]]:
                    yield self._case(name, length, _LAYOUTS[0], kind)
                    if kind == REDUCED[0]:
                        yield from (self._case(name, length, each) for each in _LAYOUTS[1:])

    def _runners_up(self, name):
        """Another topology, or other constants, would make these the choices."""
        case = self._case(name, min(self._longest(name), 300_000), _LAYOUTS[1], REDUCED[0])
        in_place = cycle([False, True])
        for choice in range(1, len(candidates_of(case, self._multiprocessors))):
            yield case._replace(choice=choice, in_place=next(in_place))

    def _counted(self):
        for name in WITH_COUNTS:
            blocks = self._ranks ** (2 if name == "all_to_all" else 1)
            for longest, layout in zip((500, 6 << 20), _LAYOUTS[1::2], strict=True):
                case = self._case(name, min(longest, self._longest(name)), layout, REDUCED[0])
                counts = [0, case.elements]
                counts += [self._rng.randint(0, case.elements) for _ in range(blocks - 2)]
                self._rng.shuffle(counts)
                yield case._replace(elements=tuple(counts))

    def _precisions(self):
        for precision, dtype in PRECISIONS:
            for name in "all_reduce", "reduce_scatter", "all_gather", "all_to_all":
                length = min(self._longest(name), (1 << 20) // self._ranks)
                case = self._case(name, length, self._rng.choice(_LAYOUTS), (dtype, "sum"))
                yield case.in_precision(precision)

    def _dynamic(self):
        for longest in 500, 6 << 20:
            capacity = max(min(longest, self._longest("all_to_all")) // (2 * ROW_ELEMENTS), 2)
            yield Case("all_to_all", self._ranks, capacity * ROW_ELEMENTS, "bfloat16", dynamic=True)
