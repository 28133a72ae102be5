"""A node of vLLM. The first takes the requests, and the others only run their workers."""

import os
import subprocess
import sys
import threading
import time

from testbed.vllm_nodes import HEADLESS

TEXT = "The history of the city begins with a small settlement on the bank of the river, where"


class Rank:
    def __init__(self, node: int, nodes: int, cores: str, *options: str) -> None:
        # vLLM pins its workers itself, and leaves its scheduler free to use any core.
        os.sched_setaffinity(0, map(int, cores.split(",")))
        del os.environ["RANK"], os.environ["WORLD_SIZE"]  # These count nodes, not vLLM's ranks.
        self.llm = self.headless = None
        options = (*options, f"--node-rank={node}")
        if node:
            self.headless = subprocess.Popen([sys.executable, *HEADLESS, *options])
            threading.Thread(target=self._end_with_headless, daemon=True).start()
            return
        from vllm import LLM, EngineArgs
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(options)
        self.llm = LLM.from_engine_args(EngineArgs.from_cli_args(parsed))
        self.words = self.llm.get_tokenizer().encode(TEXT)

    def _end_with_headless(self) -> None:
        """Otherwise the first node would wait for a node that has failed, until its timeout."""
        os._exit(self.headless.wait())

    def generate(self, prompts: int, length: int, tokens: int) -> tuple[float, list[str]] | None:
        """The seconds that it takes to continue each prompt by `tokens`, and the new texts."""
        if not self.llm:
            return None
        from vllm import SamplingParams

        greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        repeated = self.words * (prompts + length)
        requests = [{"prompt_token_ids": repeated[at : at + length]} for at in range(prompts)]
        start = time.perf_counter()
        results = self.llm.generate(requests, greedy, use_tqdm=False)
        return time.perf_counter() - start, [each.outputs[0].text for each in results]

    def communicators(self) -> list[str] | None:
        """The classes that the workers really use."""
        return self.llm.collective_rpc("communicator") if self.llm else None

    def close(self) -> None:
        if self.headless:
            self.headless.terminate()
            self.headless.wait()


class Inspection:
    """What vLLM adds to each worker's class, given --worker-extension-cls."""

    def communicator(self) -> str:
        from vllm.distributed import get_tp_group

        found = get_tp_group().device_communicator
        if type(found).__module__.startswith("plait."):
            return "Plait"
        return "vLLM's shared memory" if found.supports_tensor_dict else "Gloo"
