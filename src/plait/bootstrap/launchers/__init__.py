"""What mpirun, Slurm, torchrun and Ray tell a rank, and how it asks them."""
