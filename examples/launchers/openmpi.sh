#!/bin/sh
# Four ranks under Open MPI. For several hosts, add --host a:2,b:2
exec "${MPIRUN:-mpirun}" --oversubscribe -n 4 "$@" python "$(dirname "$0")/all_reduce.py"
