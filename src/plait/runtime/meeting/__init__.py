"""How the ranks of a job come together.

They form a `star` round rank 0, which lets in only members of the job (`arrival`, `admission`).
They know its `venue`, or get an `invitation` through a `store`. `launchers` chooses, with the help
of `mpirun`, `slurm` and `ray`.
"""
