"""Fuzzes start-up's parsers with Atheris: `python -m tests.long.fuzz.rendezvous --seconds 600`.

The first byte of an input picks the target. One that fails is saved under build/fuzz/, and
`--replay FILE` runs it again. Inputs that reached new code stay there for the next run.
"""

import argparse
import gc
import json
import random
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FunctionType

import atheris

from tests.long.fuzz.rendezvous_targets import TARGETS

_TRACED = ("plait.bootstrap", "plait.runtime", "plait.planner.tuning", "plait.topology")
_LONGEST = 4096
# Changes of single bytes seldom leave JSON whole, so half of all mutations put in one of these.
_ODD = [None, True, 0, -1, 2, 3, 65536, 1 << 64, 10**400, 0.5, 1e-320, float("inf"), float("nan")]
_ODD += ["", "0", "\ud800", "\0", "x" * 70, "::1%" + "x" * 70, [], [[]], [0], {}, {"error": "x"}]


def change(value, chance):
    """`value`, with one of its parts replaced, dropped, lengthened or doubled."""
    if isinstance(value, list | dict) and value and chance.random() < 0.85:
        place = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if (roll := chance.random()) < 0.05:
            del value[place]
        elif roll < 0.1 and isinstance(value, list):
            value.append(value[place])
        elif roll < 0.15 and isinstance(value, dict):
            value[chance.choice(["error", "file", "speed", "provider"])] = chance.choice(_ODD)
        else:
            value[place] = change(value[place], chance)
        return value
    odd = json.loads(json.dumps(chance.choice(_ODD)))
    both_text = isinstance(value, str) and isinstance(odd, str)
    return value + odd if both_text and chance.random() < 0.5 else odd


def mutate(seeds, data, longest, seed):
    chance = random.Random(seed)
    if chance.random() < 0.1:  # Or the targets with the most code would get nearly all the time.
        data = chance.choice(seeds)
    lines = data[1:].split(b"\n")
    if chance.random() < 0.5:
        with suppress(ValueError, RecursionError):
            place = chance.randrange(len(lines))
            lines[place] = json.dumps(change(json.loads(lines[place]), chance)).encode()
            return (data[:1] + b"\n".join(lines))[:longest]
    return atheris.Mutate(data, longest)


def instrument():
    """Atheris's import hook can miss the loader of an editable install, and then sees nothing."""
    for each in gc.get_objects():
        if type(each) is FunctionType and each.__globals__.get("__name__", "").startswith(_TRACED):
            atheris.instrument_func(each)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--runs", type=int, default=-1, help="Stop after this many inputs.")
    parser.add_argument("--seed", type=int, default=0, help="0 is a new one each time.")
    parser.add_argument("--findings", type=Path, default=Path("build/fuzz"))
    parser.add_argument("--replay", type=Path)
    options = parser.parse_args()
    instrument()
    targets = list(TARGETS.values())

    def run(data):
        if data:
            targets[data[0] % len(targets)][0](data[1:])

    if options.replay:
        return run(options.replay.read_bytes())
    (corpus := options.findings / "rendezvous-corpus").mkdir(parents=True, exist_ok=True)
    seeds = [bytes([number]) + seed for number, (_, own) in enumerate(targets) for seed in own]
    for index, seed in enumerate(seeds):
        (corpus / f"seed-{index}").write_bytes(seed)
    flags = {
        "max_total_time": options.seconds,
        "runs": options.runs,
        "seed": options.seed,
        "max_len": _LONGEST,
        "timeout": 20,
        "artifact_prefix": f"{options.findings}/rendezvous-",
        "verbosity": 0,
        "print_final_stats": 1,
    }
    arguments = [sys.argv[0], str(corpus), *(f"-{name}={value}" for name, value in flags.items())]
    atheris.Setup(arguments, run, custom_mutator=partial(mutate, seeds))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
