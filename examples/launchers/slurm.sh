#!/bin/sh
# Four ranks on two nodes. Submit it from this directory: sbatch slurm.sh
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
srun python all_reduce.py
