"""Tensor parallelism in transformers: each rank holds a share of every layer's weights.

    torchrun --nproc-per-node 2 examples/frameworks/transformers_tensor_parallel.py

It runs a tiny Llama with random weights, unless --model names another model.
"""

import argparse
import tempfile

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, DistributedConfig, LlamaConfig


def save_tiny_llama(folder):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=96,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.2,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def decode(model):
    """Eight tokens by greedy decoding, and the logit of each."""
    output = model.generate(
        torch.tensor([[5, 6, 7]]),
        min_new_tokens=8,
        max_new_tokens=8,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences[0, 3:].tolist(), [logits.max().item() for logits in output.logits]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--backend", default="plait", help='"default" leaves it to transformers')
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        if not options.model:  # Before there is a group, since only its rank 0 would save.
            save_tiny_llama(folder)
        if options.backend != "default":
            dist.init_process_group(options.backend)  # The one change.
        model = AutoModelForCausalLM.from_pretrained(
            options.model or folder, distributed_config=DistributedConfig(tp_plan="auto")
        )
        tokens, logits = decode(model)
    if dist.get_rank() == 0:
        print("tokens", *tokens)
        print("logits", *(f"{logit:.6f}" for logit in logits))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
