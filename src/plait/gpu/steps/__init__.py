"""What a generated kernel is made of: Triton functions that know steps, and no algorithm.

Addresses are 64-bit integers, and data is vectors of 64-bit *words*, whatever its type. Every
branch and loop is taken by all threads of a block alike, because there are barriers within them.
"""
