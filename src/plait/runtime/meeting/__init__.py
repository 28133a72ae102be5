"""The two kinds of rendezvous by which a job starts, and how its ranks come to one.

Ranks meet through a store of keys and values (`store`), or at rank 0 (`star`), which listens at a
`venue` and lets in only members of the job (`admission`). `launchers` chooses, with the help of
`mpirun`, `slurm` and `ray`.
"""
