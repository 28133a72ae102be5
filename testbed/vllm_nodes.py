"""How the tests and the benchmarks start vLLM: on this machine alone, and on two of its cores."""

# Otherwise vLLM and the Hub's client report their use over the network.
PRIVATE = dict.fromkeys(["VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"], "1")

# After the interpreter: `vllm serve`, and its form for every node but the first.
SERVE = ["-m", "vllm.entrypoints.cli.main", "serve"]
HEADLESS = [*SERVE, "--headless"]


def variables(cores, place=None):
    """For a node with a rank on each of `cores`.

    `place` must be a container: vLLM takes ranks that share /dev/shm for one node.
    """
    return PRIVATE | {
        # Without an address, vLLM looks for the route to a public one.
        "VLLM_HOST_IP": place.address() if place else "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "eth0" if place else "lo",
        "VLLM_CPU_OMP_THREADS_BIND": "|".join(map(str, cores)),
        "VLLM_MQ_MAX_CHUNK_BYTES_MB": "1",  # Its default queues would not fit a container's 64 MB.
        "HF_HUB_OFFLINE": "1",
        "SPT_NOENV": "1",  # Or a process's title overwrites the variables that tests find it by.
    }


def options(places):
    """Those that make one deployment of a node in each place. Each also needs its --node-rank."""
    # `LLM` and `vllm serve` have different defaults for these, and nodes must warm up alike.
    batches = ["--max-num-batched-tokens=4096", "--max-num-seqs=128"]
    return [f"--nnodes={len(places)}", f"--master-addr={places[0].address()}", *batches]
