"""Tune LoRA adapters of distilgpt2 by direct preference optimisation (DPO), under a limit on KL.

    uv run scripts/examples/preferences.py --run-dir runs/dpo

The base model continues each prompt twice, and the reply with more letters is the preferred one.
"""

import argparse
from pathlib import Path
from typing import Any

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxtrain as jt

PROMPT, REPLY, BATCH, BETA = 3, 3, 4, 0.5


def log_probabilities(params: gpt2.Arrays, pairs: jax.Array, heads: int) -> jax.Array:
    """From tokens ``[pairs, 2, PROMPT + REPLY]`` to ``[pairs, 2, REPLY, vocabulary]``."""
    logits = gpt2.logits(params, pairs.reshape(-1, PROMPT + REPLY)[:, :-1], heads, PROMPT - 1)
    return jax.nn.log_softmax(logits).reshape(len(pairs), 2, REPLY, -1)


def margin(ours: jax.Array, reference: jax.Array, pairs: jax.Array) -> jax.Array:
    """How much more the log-probability of the preferred reply has risen than the other's."""
    replies = pairs[..., PROMPT:, None]
    gain = jnp.take_along_axis(ours, replies, 3) - jnp.take_along_axis(reference, replies, 3)
    return (gain[:, 0] - gain[:, 1]).sum((1, 2))


def divergence(ours: jax.Array, reference: jax.Array) -> jax.Array:
    """KL(ours, reference) over the whole vocabulary, in nats for each token of a pair's replies."""
    return (jnp.exp(ours) * (ours - reference)).sum(3).mean((1, 2))


def language_model(folder: Path, key: jax.Array) -> jt.Model:
    base, config = gpt2.load(folder)

    def apply(params: dict, state: None, x: jax.Array, key: jax.Array, train: bool) -> tuple:
        return log_probabilities(params, x, config["n_head"]), state, {}

    model = jt.Model(apply, {"base": base, "lora": gpt2.adapters(key, config)})
    return model.freeze(lambda path, array: path.startswith("base/"))


def build(model: jt.Model, mu: float | jt.Controller, optimizer: Any) -> jt.Trainer:
    objective = (
        jt.Objective(lambda ctx: -jax.nn.log_sigmoid(BETA * ctx.features["margin"]))
        .let("reference", jt.teacher(model))
        .let("margin", lambda ctx: margin(ctx.output, ctx.features["reference"], ctx.batch["x"]))
        .add("kl", lambda ctx: divergence(ctx.output, ctx.features["reference"]), mu)
    )
    metrics = {"accuracy": lambda ctx: ctx.features["margin"] > 0}
    return jt.Trainer(model, objective, optimizer, metrics=metrics)


def ranked_pairs(folder: Path, model: jt.Model, key: jax.Array, count: int) -> np.ndarray:
    """Each has a prompt of its own from Python's documentation, and the preferred reply first."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    text = gpt2.paragraphs(folder, 4 * PROMPT, 800, 0)[0]["x"].reshape(-1, PROMPT)
    prompts = np.asarray(jax.random.permutation(key, np.unique(text[text.all(1)], axis=0)))
    heads = gpt2.configuration(folder)["n_head"]

    @jax.jit
    def extended(params: gpt2.Arrays, tokens: jax.Array, key: jax.Array) -> jax.Array:
        logits = gpt2.logits(params, tokens, heads, tokens.shape[1] - 1)
        return jnp.hstack([tokens, jax.random.categorical(key, logits)])

    pairs: list[np.ndarray] = []
    for start in range(0, len(prompts) - 32, 32):
        tokens = prompts[start : start + 32].repeat(2, 0)
        for own in jax.random.split(jax.random.fold_in(key, start), REPLY):
            tokens = extended(model.unwrap(), tokens, own)
        for pair in np.asarray(tokens).reshape(32, 2, -1):
            replies = (tokenizer.decode(row[PROMPT:].tolist()) for row in pair)
            first, second = (sum(map(str.isalpha, reply)) for reply in replies)
            if first != second:
                pairs.append(pair if first > second else pair[::-1])
        if len(pairs) >= count:
            return np.stack(pairs[:count])
    raise SystemExit(f"The text has prompts for only {len(pairs)} pairs.")


def bytes_in_memory() -> int:
    """Of all live JAX arrays, counting a buffer once however many arrays share it."""
    arrays = [a for a in jax.live_arrays() if jnp.issubdtype(a.dtype, jnp.floating)]
    return sum({a.unsafe_buffer_pointer(): a.nbytes for a in arrays}.values())


def main(given: list[str] | None = None) -> jt.Result:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=gpt2.DEFAULT, help="a folder, or a name on the Hub")
    parser.add_argument("--run-dir", type=Path, default=Path("runs/dpo"))
    parser.add_argument("--limit", type=float, default=0.1, help="of the divergence, in nats")
    parser.add_argument("--pairs", type=int, default=400, help="and half as many are held out")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(given)
    folder, count = gpt2.folder_of(arguments.model), arguments.pairs
    keys = jax.random.split(jax.random.key(arguments.seed), 3)
    model = language_model(folder, keys[0])
    train, held_out = np.split(ranked_pairs(folder, model, keys[1], count + count // 2), [count])

    rate = optax.cosine_decay_schedule(1.5e-3, 300, alpha=0.3)
    trainer = build(model, jt.mu.target(arguments.limit, rate=0.15), optax.adam(rate))
    held: list[int] = []
    result = jt.fit(
        trainer,
        {"x": train},
        key=keys[2],
        epochs=arguments.epochs,
        batch_size=BATCH,
        stop=jt.EarlyStopping("train/task", "min"),  # it keeps the best epoch within the limit
        callbacks=[jt.Callback(on_epoch_end=lambda event: held.append(bytes_in_memory()))],
        run_dir=arguments.run_dir,
    )
    scores = jt.evaluate(trainer, result.model, {"x": held_out}, batch_size=20)
    print(f"{result}\nHeld out: accuracy {scores['accuracy']:.3f}, divergence {scores['kl']:.4f}")
    for name, size in {
        "The base model": sum(array.nbytes for array in jax.tree.leaves(model.frozen)),
        "All arrays in memory": max(held, default=bytes_in_memory()),
        "The run directory": sum(file.stat().st_size for file in arguments.run_dir.rglob("*")),
    }.items():
        print(f"{name}: {size / 2**20:.0f} MiB")
    return result


if __name__ == "__main__":
    main()
