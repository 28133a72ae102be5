"""The kernel and what it is made of: Triton functions that know steps, and no algorithm.

Addresses are 64-bit integers. What describes a batch has the shape [1, rows, columns], a thread for
each operand. Data has the shape [accesses, rows, columns], and is *units* whatever its type: 16
bytes as a pair of 64-bit words.

Every branch and loop is taken by all threads of a block alike, because there are barriers within
them. So whatever a peer may be writing is read by one thread only, and reduced over the block.
"""
