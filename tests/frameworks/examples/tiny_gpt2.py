"""A GPT-2 with random weights, and a plain decoder for it that shares no code with the example."""

import json

import numpy as np
from safetensors.numpy import save_file

# Neither the heads nor the vocabulary divide evenly among two or three ranks.
LAYERS, HEADS, WIDTH, CONTEXT, VOCABULARY = 2, 5, 40, 32, 101


def write(folder):
    """Save the model as the Hub would, and return its weights. Token n is the word "wn"."""
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (CONTEXT, WIDTH)}
    parts = {
        "ln_1": (WIDTH,),
        "attn.c_attn": (WIDTH, 3 * WIDTH),
        "attn.c_proj": (WIDTH, WIDTH),
        "ln_2": (WIDTH,),
        "mlp.c_fc": (WIDTH, 4 * WIDTH),
        "mlp.c_proj": (4 * WIDTH, WIDTH),
    }
    modules = {f"h.{n}.{part}": shape for n in range(LAYERS) for part, shape in parts.items()}
    for name, shape in (modules | {"ln_f": (WIDTH,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.3, shape).astype("f4") for name, shape in shapes.items()}
    for name in weights:
        if "ln_" in name and name.endswith("weight"):
            weights[name] += 1  # Or the biases decide, and one token repeats for ever.

    config = {
        "n_layer": LAYERS,
        "n_head": HEADS,
        "n_embd": WIDTH,
        "n_positions": CONTEXT,
        "vocab_size": VOCABULARY,
        "layer_norm_epsilon": 1e-5,
    }
    words = {f"w{token}": token for token in range(VOCABULARY)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"},
    }
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return weights


def next_token(weights, tokens):
    """In float64, over the whole sequence, with no cache."""

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def attend(queries, keys, values):
        scores = np.tril(np.exp(queries @ keys.T / np.sqrt(WIDTH / HEADS)))
        return scores / scores.sum(-1, keepdims=True) @ values

    x = weights["wte.weight"][tokens].astype("f8") + weights["wpe.weight"][: len(tokens)]
    for h in (f"h.{layer}" for layer in range(LAYERS)):
        qkv = np.hsplit(linear(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x)), 3 * HEADS)
        x += linear(f"{h}.attn.c_proj", np.hstack([attend(*qkv[n::HEADS]) for n in range(HEADS)]))
        y = linear(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x))
        y *= (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))) / 2
        x += linear(f"{h}.mlp.c_proj", y)
    return int((weights["wte.weight"] @ norm("ln_f", x[-1])).argmax())
