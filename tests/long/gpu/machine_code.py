"""What is wrong with a kernel's compiled code, which the interpreter could not show.

It has no warps, registers or caches, so it misses any fault of a barrier, a scope or a width.
"""

import re

from plait.compiler.plan import Protocol

# One letter for each instruction that matters, in the order of the text.
PTX = {
    "B": r"bar(rier)?\.(cta\.)?sync",
    "F": r"fence\.acq_rel\.sys",
    "C": r"st\.relaxed\.sys\.global\.v2",  # Cells of ll.
    "S": r"st\.relaxed\.sys",  # A flag, a credit or a report.
    "V": r"ld\.relaxed\.sys\.global\.v2",
    "A": r"ld\.acquire\.sys\.global\.b64 %rd",  # Of flags, and not of the kernel status.
    "P": r"ld\.relaxed\.sys|ld\.global\.sys\.acquire|ld\.acquire\.sys",
    "R": r"(atom|red)\.global\.gpu\.",  # The count of running blocks.
    "d": r"(ld|st)\.global",
    "?": r"\b(atom|red|fence|membar)\.|\.(acquire|release|relaxed)",
}
GCN = {
    "W": r"s_waitcnt vmcnt\(0\)",
    "B": r"s_barrier",
    "F": r"buffer_wbl2 sc0 sc1",
    "I": r"buffer_inv sc0 sc1",
    "S": r"global_atomic_swap_x2 .* sc1",
    "C": r"_store_dwordx\d .* sc0 sc1",
    "V": r"_load_dwordx\d .* sc0 sc1",
    "s": r"(global|buffer|flat)_store",
}


def letters(code, table):
    found = []
    for line in code.splitlines():
        found += [letter for letter, pattern in table.items() if re.search(pattern, line)][:1]
    return "".join(found)


def ptx_faults(variant, ptx):
    code, is_ll = letters(ptx, PTX), variant.protocol is Protocol.ll
    checks = {
        "an atomic or a fence of an unexpected scope": "?" in code,
        "blocks are not counted in and out at the GPU's scope": code.count("R") != 2,
        "a system fence in ll": is_ll and "F" in code,
        "cells go through a cache": is_ll and not ("V" in code and "C" in code),
        "not one fence for all of a batch's flags": not is_ll and code.count("F") != 1,
        "a flag that does not release": not is_ll and "FS" not in code,
        "a flag that is not acquired": not is_ll and "A" not in code,
        "no barrier between data and flag": re.search("d[^B]*F", code),
    }
    return [fault for fault, is_found in checks.items() if is_found]


def gcn_faults(variant, assembly):
    code, is_ll = letters(assembly, GCN), variant.protocol is Protocol.ll
    # The compiler's own waits are for loads, and come and go with its choice of registers.
    own_wait = r";;#ASMSTART\s+s_waitcnt vmcnt\(0\)\s+;;#ASMEND(?:(?!_store|_atomic).)*?s_barrier"
    waits = re.search(own_wait, assembly, re.DOTALL)
    checks = {
        "a wave passes the barrier before its stores have ended": not waits,
        "cells go through a cache": is_ll and not ("V" in code and "C" in code),
        "a flag that does not release": not is_ll and not re.search("FW*S", code),
        "a flag that is not acquired": not is_ll and "I" not in code,
        "no wait between data and flag": not is_ll and _store_reaches_fence(assembly),
    }
    return [fault for fault, is_found in checks.items() if is_found]


def _store_reaches_fence(assembly):
    """Without the kernel's own wait, on any path. Blocks stand in any order."""
    lines = [line.strip() for line in assembly.splitlines()]
    labels = {line.partition(":")[0]: at for at, line in enumerate(lines) if line[:4] == ".LBB"}
    pending, seen = [at for at, line in enumerate(lines) if letters(line, GCN) == "s"], set()
    while pending:
        if (at := pending.pop()) in seen or lines[at].startswith((";;#ASMSTART", "s_endpgm")):
            continue
        seen.add(at)
        if letters(lines[at], GCN) == "F":
            return True
        if branch := re.match(r"s_c?branch\w* (\.LBB\w+)", lines[at]):
            pending.append(labels[branch[1]])
        if not lines[at].startswith("s_branch"):
            pending.append(at + 1)
    return False


def wide_loops(sass):
    """How many separate loops load and store data, all of it in accesses of 128 bits."""
    lines = [
        (int(found[1], 16), found[2])
        for found in re.finditer(r"^\s*/\*([0-9a-f]{4,})\*/\s+(.*?);", sass, re.MULTILINE)
    ]
    loops = [
        (int(found[1], 16), address)
        for address, text in lines
        if (found := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)) and int(found[1], 16) < address
    ]
    starts = set()
    for start, end in loops:
        body = " ".join(text for address, text in lines if start <= address <= end)
        # What remains of 64 bits and the system's scope is a wait's look at the kernel status.
        accesses = set(re.findall(r"\b(LDG|STG)\.E(?!\.64\.STRONG\.SYS)(\.128)?", body))
        if accesses == {("LDG", ".128"), ("STG", ".128")}:
            starts.add(start)
    return len(starts)
