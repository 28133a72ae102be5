"""The programs that the ranks of a benchmark run. Each defines a class `Rank`.

The MPI libraries run them in virtual environments of their own, so a program imports a library
only when it is asked to measure it.
"""
