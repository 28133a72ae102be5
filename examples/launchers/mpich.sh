#!/bin/sh
# Four ranks under MPICH. For several hosts, add -hosts a:2,b:2
exec "${MPIRUN:-mpirun}" -n 4 "$@" python "$(dirname "$0")/all_reduce.py"
