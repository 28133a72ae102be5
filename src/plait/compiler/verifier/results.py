"""Compare what each rank ends with to the contract, and show where a wrong result comes from."""

from collections.abc import Iterator

from plait.compiler.verifier.expressions import Expression, Piece
from plait.compiler.verifier.graph import Graph
from plait.compiler.verifier.symmetry import run_of
from plait.compiler.verifier.values import Run, Values
from plait.errors import VerificationError, name_ranks
from plait.language.bundles import bits
from plait.language.cells import Cells
from plait.language.places import INPUT, OUTPUT, Place
from plait.language.tabulated import Tabulated


def check_results(graph: Graph, order: list[int], cells: Cells) -> Values:
    run = run_of(graph)(graph, order, cells)
    if isinstance(run.collective, Tabulated):
        _check_table(run, run.collective)
    else:
        _check_contract(run)
    return run.values


def count_finished(graph: Graph, order: list[int], cells: Cells) -> list[int]:
    """For each rank, how many chunks of its output end as the root's should."""
    run = Run(graph, order, cells)
    return [_count_finished(run, rank) for rank in range(len(cells))]


def _check_contract(run: Run) -> None:
    first_seen: dict[Piece, tuple[int, int]] = {}
    checked: dict[int, Piece] = {}
    for rank in range(len(run.graph.schedule.lanes)):
        for position, piece in enumerate(run.pieces[rank][OUTPUT]):
            number = run.memory.get(run.cells[rank][OUTPUT] + position, -1)
            if checked.get(number) == piece:  # Another rank ends with the very same.
                continue
            place = Place(OUTPUT, position)
            number = _finished(run, rank, place, piece)
            checked[number] = piece
            _note(run, run.table[number])
            other, other_number = first_seen.setdefault(piece, (rank, number))
            if number != other_number and not run.values.disagreement:
                run.values.disagreement = (
                    f"ranks {other} and {rank} reduce {place} in different orders"
                )


def _check_table(run: Run, table: Tabulated) -> None:
    run.values.is_checked = bool(table.results)
    run.values.completes.clear()  # Nothing says what an average would divide by.
    ends = {
        (rank, position): run.content(rank, Place(OUTPUT, position))
        for rank, (_, outputs) in enumerate(table.sizes)
        for position in range(outputs)
    }
    for (rank, _), number in ends.items():
        if number is None:
            run.values.gaps.add(rank)
        else:
            _note(run, run.table[number])
    bags = run.table.inputs() if table.results else []
    for (rank, position), wanted in table.results.items():
        if (number := ends[rank, position]) is None or dict(bags[number]) != dict(wanted):
            place = Place(OUTPUT, position)
            raise _wrong(run, rank, place, f"{place} is not what the program computes")


def _count_finished(run: Run, rank: int) -> int:
    finished = 0
    for position, piece in enumerate(run.pieces[run.collective.root][OUTPUT]):
        if (number := run.content(rank, Place(OUTPUT, position))) is not None:
            value = run.table[number]
            is_whole = value.ranks == run.wanted(piece.block) and not value.twice
            finished += value.piece == piece and is_whole
    return finished


def _note(run: Run, result: Expression) -> None:
    run.values.rounds_once &= result.depth <= 1
    run.values.in_rank_order &= result.in_rank_order


def _finished(run: Run, rank: int, place: Place, piece: Piece) -> int:
    number = run.content(rank, place)
    if number is None:
        problem = f"no step writes {place}, which is for {run.name(piece)}"
        if run.is_ragged:
            chunks = run.collective.chunks(rank, OUTPUT)
            problem += f". It is one of the {chunks} that @algorithm(chunks=) makes"
        giver = run.collective.contributors(piece.block)[0]
        raise _wrong(run, rank, place, problem, *_fate(run, "That data", piece, giver, rank))
    value = run.table[number]
    if value.piece != piece:
        problem = f"{place} is for {run.name(piece)}, but ends as {run.name(value.piece)}"
        raise _wrong(run, rank, place, problem)
    lacking = run.wanted(piece.block) & ~value.ranks
    if not (mask := lacking or value.twice):
        return number

    bit = mask & -mask
    giver = bit.bit_length() - 1
    start = Place(INPUT, run.pieces[giver][INPUT].index(piece))
    example = f"If rank {giver}'s {start} holds 1 and all else 0, rank {rank}'s {place} ends as"
    if lacking:
        problem = f"{place} ends without the contribution of {name_ranks(bits(mask))}"
        fate, node = _fate(run, "That 1", piece, giver, rank)
        raise _wrong(run, rank, place, problem, f"{example} 0, not 1. {fate}", node)
    problem = f"{place} counts the contribution of {name_ranks(bits(mask))} more than once"
    node = next(node for node, each in _history(run, piece) if each.twice & bit)
    example += " more than 1. It is first counted twice in"
    raise _wrong(run, rank, place, problem, example, node)


def _fate(run: Run, subject: str, piece: Piece, giver: int, rank: int) -> tuple[str, int]:
    """What becomes of a contribution that `rank` lacks, and in which step, or -1."""
    graph = run.graph
    if nodes := [node for node, each in _history(run, piece) if each.ranks >> giver & 1]:
        near = [node for node in nodes if graph.sites[node].rank == rank]
        return f"{subject} is last seen in", (near or nodes)[-1]
    cell = run.cells[giver][INPUT] + run.pieces[giver][INPUT].index(piece)
    if cell in run.last_writer:
        return f"{subject} is never read, and is overwritten in", run.last_writer[cell]
    return f"{subject} is never read.", -1


def _history(run: Run, piece: Piece) -> Iterator[tuple[int, Expression]]:
    for node in run.order:
        for number in run.results[node]:
            if run.table[number].piece == piece:
                yield node, run.table[number]


def _wrong(
    run: Run, rank: int, place: Place, problem: str, example: str = "", witness: int = -1
) -> VerificationError:
    """`example` leads up to the step `witness`, if there is one."""
    graph, origin = run.graph, ""
    if witness >= 0:
        example, origin = f"{example}\n  {graph.describe(witness)}", graph.steps[witness].origin
    node = run.last_writer.get(run.cells[rank][OUTPUT] + place.position)
    if node is not None:
        return graph.error("result", node, problem, place, example)
    message = f"{graph.schedule.name} is wrong at rank {rank}: {problem}\n{example}".rstrip()
    return VerificationError(
        f"{origin and origin + ': '}{message}", "result", rank, chunk=str(place)
    )
