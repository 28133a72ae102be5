"""Generate text with vLLM's CPU backend, on a model that is split over two ranks.

    PLAIT_VLLM=1 python examples/vllm_generate.py
    PLAIT_VLLM=1 python examples/vllm_generate.py -tp 1 -pp 2    # A pipeline instead.

Nothing here names Plait: without PLAIT_VLLM, the script runs on vLLM's own collectives. It takes
all of vLLM's engine options. On a machine with one NUMA node, vLLM also needs to be told each
rank's cores, as in VLLM_CPU_OMP_THREADS_BIND='0|1'.
"""

from vllm import LLM, EngineArgs, SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser


def main() -> None:
    parser = FlexibleArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="Once upon a time")
    parser.add_argument("--tokens", type=int, default=24)
    EngineArgs.add_cli_args(parser)
    parser.set_defaults(
        model="distilbert/distilgpt2", tensor_parallel_size=2, kv_cache_memory_bytes=1 << 28
    )
    options = parser.parse_args()

    llm = LLM.from_engine_args(EngineArgs.from_cli_args(options))
    greedy = SamplingParams(temperature=0, max_tokens=options.tokens)
    (result,) = llm.generate(options.prompt, greedy, use_tqdm=False)
    print(f"Text: {options.prompt + result.outputs[0].text!r}")


if __name__ == "__main__":  # vLLM's workers import this file again.
    main()
