"""How the ranks of a job come together.

They form a `star` round rank 0, which admits only a `caller` that has `credentials` (`arrival`,
`admission`). They know its `venue`, or get an `invitation` through a `store`. `launchers` chooses
by the `environment`, with the help of `mpirun`, `slurm` and `ray`.
"""
