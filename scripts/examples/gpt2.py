"""GPT-2 as a plain function, with low-rank adapters on its attention, and text to train it on.

To compare its logits with those of the transformers library:

    uv run --no-dev --with torch --with transformers scripts/examples/gpt2.py
"""

import argparse
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

DEFAULT, RANK, PADDING = "distilbert/distilgpt2", 8, -100

Arrays = dict[str, Any]


def folder_of(name: str) -> Path:
    """A folder that holds the model's files, or else a model on the Hugging Face Hub."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors", "tokenizer.json"]
    return Path(snapshot_download(name, allow_patterns=files))


def configuration(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_text())


def load(folder: Path) -> tuple[Arrays, dict[str, Any]]:
    """The weights and the configuration. Each array is read through a mapping of its own."""
    from safetensors import safe_open

    def read(name: str) -> jax.Array:
        with safe_open(folder / "model.safetensors", "numpy") as file:
            return jax.block_until_ready(jnp.asarray(file.get_tensor(name)))

    with safe_open(folder / "model.safetensors", "numpy") as file:
        names = [name for name in list(file.keys()) if not name.endswith(".attn.bias")]
    weights = {name.removeprefix("transformer."): read(name) for name in names}
    return weights, configuration(folder)


def adapters(key: jax.Array, config: dict[str, Any]) -> list[Arrays]:
    """``up`` starts at 0, so that adapters of zeros, and these, leave the base model as it is."""
    width = config["n_embd"]
    return [
        {
            "down": jax.random.normal(own, (width, RANK)) / width**0.5,
            "up": jnp.zeros((RANK, 3 * width)),
        }
        for own in jax.random.split(key, config["n_layer"])
    ]


def logits(params: Arrays, tokens: jax.Array, heads: int, start: int = 0) -> jax.Array:
    """From position ``start`` on. ``params`` holds the ``base`` weights and ``lora`` adapters."""
    base = params["base"]

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ base[f"{name}.weight"] + base[f"{name}.bias"][None, None]

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=1e-5)
        return x * base[f"{name}.weight"][None, None] + base[f"{name}.bias"][None, None]

    x = base["wte.weight"][tokens] + base["wpe.weight"][None, : tokens.shape[1]]
    for layer, lora in enumerate(params["lora"]):
        at, inputs = f"h.{layer}", norm(f"h.{layer}.ln_1", x)
        mixed = dense(f"{at}.attn.c_attn", inputs) + inputs @ lora["down"] @ lora["up"]
        parts = (part.reshape(*tokens.shape, heads, -1) for part in jnp.split(mixed, 3, -1))
        attended = jax.nn.dot_product_attention(*parts, is_causal=True)
        x = x + dense(f"{at}.attn.c_proj", attended.reshape(x.shape))
        hidden = jax.nn.gelu(dense(f"{at}.mlp.c_fc", norm(f"{at}.ln_2", x)))
        x = x + dense(f"{at}.mlp.c_proj", hidden)
    return jnp.einsum("btd,vd->btv", norm("ln_f", x[:, start:]), base["wte.weight"])


def paragraphs(folder: Path, length: int, train: int, valid: int) -> list[Arrays]:
    """Python's own documentation, a paragraph a row, padded. The two sets share no paragraph."""
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    texts = {" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n")}
    texts = np.random.default_rng(0).permutation(sorted(text for text in texts if len(text) > 80))
    tokens = np.full((train + valid, length + 1), PADDING, np.int32)
    for row, text in zip(tokens, texts[::-1], strict=False):
        ids = tokenizer.encode(str(text)).ids[: length + 1]
        row[: len(ids)] = ids
    return [
        {"x": rows[:, :-1].clip(0), "y": rows[:, 1:]} for rows in (tokens[valid:], tokens[:valid])
    ]


def main() -> None:
    import torch
    from transformers import AutoModelForCausalLM

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT, help="a folder, or a name on the Hub")
    folder = folder_of(parser.parse_args().model)
    base, config = load(folder)
    tokens = np.random.default_rng(0).integers(config["vocab_size"], size=(4, 64))
    params = {"base": base, "lora": adapters(jax.random.key(0), config)}
    ours = np.asarray(jax.jit(logits, static_argnums=2)(params, tokens, config["n_head"]))
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor(tokens)).logits.numpy()
    print(f"Logits of up to {abs(theirs).max():.0f}, differ by {abs(ours - theirs).max():.1e}.")


if __name__ == "__main__":
    main()
