#!/bin/sh
# Two ranks on this node. For several nodes, run this on each with
#   --nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=FIRST_NODE:29400
exec torchrun --nproc-per-node=2 "$@" "$(dirname "$0")/all_reduce.py"
