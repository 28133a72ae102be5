"""Where things lie in a rank's peer memory and its kernel status, in bytes.

A rank has an *inbox* for each peer, connection and protocol. It holds the slots that the peer
writes, and what this rank knows of the same connection's other direction.
"""

from plait.compiler.plan import Protocol

MAX_RANKS = 16

# Thread blocks wait for those of their peers, so all must be resident at once, beside other work.
MAX_BLOCKS = 32

# A thread block is rows of 32 threads, each a warp on NVIDIA's GPUs. A row works on one step of a
# batch, and has a column for each of that step's operands. Every row executes every instruction,
# so `ll`, whose time goes on instructions and not on bytes, has fewer.
ROWS = {Protocol.ll: 8, Protocol.simple: 16}
COLUMNS = 32
ROW_ACCESS_BYTES = 16 * COLUMNS

CONNECTIONS = 64  # From one rank to another.
LINE = 128  # Words with different writers are this far apart.

NUMBERS = 1 << 31  # After so many messages, a connection's numbers come round.

# An inbox starts with these. The peer writes the first: the flag of the last message that it has
# finished with.
FREED = 0
SENT, RECEIVED = LINE, LINE + 8
FIRST_SLOT = 2 * LINE

# A slot is a line for the flag, and then the payload. That of `ll` is twice as long as its slice.
SLICE_BYTES = {Protocol.ll: 8 << 10, Protocol.simple: 128 << 10}
SLOT_BYTES = {
    Protocol.ll: LINE + 2 * SLICE_BYTES[Protocol.ll],
    Protocol.simple: LINE + SLICE_BYTES[Protocol.simple],
}
# At least the schedules' CAPACITY. With more, a sender seldom has to wait for `FREED`.
SLOTS = {Protocol.ll: 8, Protocol.simple: 2}

INBOX_AT = {
    Protocol.ll: 0,
    Protocol.simple: FIRST_SLOT + SLOTS[Protocol.ll] * SLOT_BYTES[Protocol.ll],
}
INBOXES_BYTES = sum(FIRST_SLOT + SLOTS[each] * SLOT_BYTES[each] for each in SLOTS)

# A dynamic call's table of 64-bit words: its starts, lengths and counts for each peer, and errors.
STARTS = (0, 8 * MAX_RANKS)
LENGTHS = (16 * MAX_RANKS, 24 * MAX_RANKS)
COUNTS = 32 * MAX_RANKS
OWN_ERROR, ANY_ERROR, TOTAL_ROWS, ROW_BYTES, TO_HEAR = range(40 * MAX_RANKS, 40 * MAX_RANKS + 40, 8)

RUNNING = 1024  # Which call's blocks are running, and whether any has ever failed.
PEERS = 1536  # A word for each peer: how far its inboxes for this rank are from this rank's for it.
RELEASED = 2048  # A byte for each peer, which sets it when it is done with this memory.
SCRATCH_AT, SCRATCH_BYTES = 4096, 8 << 20
FIRST_INBOX = SCRATCH_AT + SCRATCH_BYTES

# The kernel status. After what the engine reads, it has each rank's latest routing error.
STOP, REFUSED, REPORTS, REPORT_BYTES = 0, 8, LINE, 16
FOREIGN = 1 << 15  # native/engine/kernel_status.h says what a report holds.
ERROR_CODES = REPORTS + MAX_BLOCKS * REPORT_BYTES
STATUS_BYTES = ERROR_CODES + 8 * MAX_RANKS


def memory_bytes(ranks: int) -> int:
    return FIRST_INBOX + (ranks - 1) * CONNECTIONS * INBOXES_BYTES


def first_inbox(owner: int, peer: int, protocol: Protocol) -> int:
    """Those of the peer's further connections follow, `INBOXES_BYTES` apart."""
    return FIRST_INBOX + (peer - (peer > owner)) * CONNECTIONS * INBOXES_BYTES + INBOX_AT[protocol]


def peer_distances(rank: int, memories: list[int]) -> list[int]:
    """The words at `PEERS`, from the address of each rank's memory."""
    return [
        (memory + first_inbox(peer, rank, Protocol.ll))
        - (memories[rank] + first_inbox(rank, peer, Protocol.ll))
        for peer, memory in enumerate(memories)
    ]
