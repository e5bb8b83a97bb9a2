"""Fine-tune LoRA adapters of distilgpt2 on Python's documentation, staying near the base model.

    uv run scripts/examples/finetune.py --run-dir runs/lora

The loss is the cross-entropy of the tokens that are not padding. A second term, the divergence
from the base model, is held at a limit. Kill the script and start it again: it resumes.
"""

import argparse
from pathlib import Path

import gpt2
import jax
import jax.numpy as jnp
import optax

import jaxtrain as jt


def divergence_from_the_base(ctx: jt.Context) -> jax.Array:
    """For each token. With adapters of zeros the model is the base, so that takes no copy."""
    base = jax.nn.log_softmax(ctx.apply(ctx.batch["x"], optax.tree.zeros_like(ctx.params)))
    return (jnp.exp(base) * (base - jax.nn.log_softmax(ctx.output))).sum(-1)


def build(
    folder: Path, mu: float | jt.Controller, optimizer: optax.GradientTransformation
) -> jt.Trainer:
    base, config = gpt2.load(folder)
    params = {"base": base, "lora": gpt2.adapters(jax.random.key(0), config)}

    def apply(params: dict, state: None, x: jax.Array, key: jax.Array, train: bool) -> tuple:
        return gpt2.logits(params, x, config["n_head"]), state, {}

    model = jt.Model(apply, params)  # which takes the arrays as they are; from_function copies them
    objective = jt.Objective(jt.masked(jt.losses.cross_entropy(), ignore=gpt2.PADDING))
    return jt.Trainer(
        model.freeze(lambda path, array: path.startswith("base/")),
        objective.add("kl", jt.masked(divergence_from_the_base, ignore=gpt2.PADDING), mu),
        optimizer,
        metrics={"perplexity": jt.masked(jt.metrics.perplexity(), ignore=gpt2.PADDING)},
    )


def main(given: list[str] | None = None) -> jt.Result:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=gpt2.DEFAULT, help="a folder, or a name on the Hub")
    parser.add_argument("--run-dir", default="runs/lora")
    parser.add_argument("--limit", type=float, default=0.1, help="of the divergence, in nats")
    parser.add_argument("--rows", type=int, default=120, help="paragraphs to train on")
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args(given)
    folder = gpt2.folder_of(arguments.model)
    train, valid = gpt2.paragraphs(folder, 48, arguments.rows, 32)
    mu = jt.mu.target(arguments.limit, rate=0.1, every=25)
    result = jt.fit(
        build(folder, mu, jt.optimizers.adam(1e-3)),
        train,
        valid=jt.Validation(valid, before=True),
        key=jax.random.key(0),
        epochs=arguments.epochs,
        batch_size=4,
        run_dir=arguments.run_dir,
        checkpoint_every=10,
    )
    perplexity = result.validations["valid/perplexity"]
    print(f"Validation perplexity: {perplexity[0]:.1f} before, and {perplexity[-1]:.1f} after.")
    for name in ("train/kl", "valid/kl", "mu/kl"):
        print(f"{name}: {result.history[name][-1]:.4f}")
    return result


if __name__ == "__main__":
    main()
