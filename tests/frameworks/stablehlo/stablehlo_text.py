"""StableHLO as text, written and read without the code under test."""

import re
from collections import Counter

import numpy as np

KINDS = (
    *("all_reduce", "all_gather", "reduce_scatter"),
    *("all_to_all", "collective_permute", "collective_broadcast"),
)
REDUCING, GATHERING = ("all_reduce", "reduce_scatter"), KINDS[:3]
T = "tensor<6xi32>"


def table(rows):
    """Groups or pairs, with short rows padded. Text is passed on as it is."""
    if isinstance(rows, str):
        return rows
    width = max(map(len, rows))
    padded = [[*map(int, row), *[-1] * (width - len(row))] for row in rows]
    return f"dense<{padded}> : tensor<{len(rows)}x{width}xi64>"


def collective(
    kind,
    rows,
    operands="%x",
    *,
    channel=None,
    global_ids=False,
    takes=T,
    gives=None,
    parts=1,
    operator="add",
):
    """The right-hand side of an operation. `parts` is for an all_to_all."""
    gives = gives or takes
    name = "source_target_pairs" if kind == "collective_permute" else "replica_groups"
    attributes = [f"{name} = {table(rows)}"]
    if channel is not None:
        handle = f"#stablehlo.channel_handle<handle = {channel}, type = 1>"
        attributes.append(f"channel_handle = {handle}")
    attributes += ["use_global_device_ids"] * global_ids
    attributes += {
        "all_gather": ["all_gather_dim = 0"],
        "reduce_scatter": ["scatter_dimension = 0"],
        "all_to_all": ["split_dimension = 0", "concat_dimension = 0", f"split_count = {parts}"],
    }.get(kind, [])
    region = ""
    if kind in REDUCING:
        scalar = re.sub(r"<([\d?]+x)*", "<", gives.split(", tensor")[0], count=1)
        region = (
            f"({{^bb0(%p: {scalar}, %q: {scalar}): %r = stablehlo.{operator} %p, %q : {scalar} "
            f"stablehlo.return %r : {scalar}}})"
        )
    return (
        f'"stablehlo.{kind}"({operands}) {region} {{{", ".join(attributes)}}} '
        f": ({takes}) -> ({gives})"
    )


def module(body, grid=None, takes=T, gives=None, beside=""):
    """Its function `f` takes %x and returns %y. `grid` is (replicas, partitions)."""
    gives = gives or takes
    counts = zip(("replicas", "partitions"), grid or (None, None), strict=True)
    declared = ", ".join(f"mhlo.num_{name} = {count} : i32" for name, count in counts if count)
    return (
        f"module attributes {{{declared}}} {{\n"
        f"func.func @f(%x: {takes}) -> {gives} {{\n{body}\nreturn %y : {gives}\n}}\n"
        f"{beside}\n}}\n"
    )


def single(kind, rows, grid=None, **options):
    types = {name: options[name] for name in ("takes", "gives") if name in options}
    return module(f"%y = {collective(kind, rows, **options)}", grid, **types)


def alone(kind, count):
    """The groups or pairs by which each of `count` ids keeps to itself."""
    return [[each] * (2 if kind == "collective_permute" else 1) for each in range(count)]


def constant(values, element="i32"):
    shape = "".join(f"{length}x" for length in np.shape(values))
    return f"stablehlo.constant dense<{np.asarray(values).tolist()}> : tensor<{shape}{element}>"


def collectives_in(text):
    return Counter(re.findall(rf'"stablehlo\.({"|".join(KINDS)})"\(', text))


def outcomes(result):
    return [finding.outcome for finding in result.findings]
