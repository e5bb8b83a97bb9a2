"""Learn features of Fashion-MNIST from a mean teacher, while a linear probe reads 1% of the labels.

    uv run scripts/examples/mean_teacher.py

The student sees one view of an image, and must pick the teacher's code for another view of it from
those of the whole batch, as in MoCo v3. The labels never reach the encoder.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from images import FASHION, read_images
from networks import Layers, dense, layers_of

import jaxtrain as jt

WIDTH, BATCH, LABELLED_BATCH, TEMPERATURE, DECAY = 512, 250, 50, 0.2, 0.003

Params = dict[str, Layers]
Batch = dict[str, Any]


def view(key: jax.Array, images: jax.Array) -> jax.Array:
    """Move each image by up to a pixel, bend its grey levels, and hide a tenth of its squares."""
    rows, keys = len(images), jax.random.split(key, 3)
    padded = jnp.pad(images, ((0, 0), (1, 1), (1, 1)))
    corners = jax.random.randint(keys[0], (rows, 2), 0, 3)
    x = jax.vmap(lambda image, at: jax.lax.dynamic_slice(image, at, (28, 28)))(padded, corners)
    bend = jnp.exp(jax.random.uniform(keys[1], (rows, 1, 1), minval=-3.6, maxval=1.2))
    shown = jax.random.bernoulli(keys[2], 0.9, (rows, 7, 7)).repeat(4, 1).repeat(4, 2)
    return jnp.where(shown, x / (x + bend * (1 - x)), 0)


def one_view(key: jax.Array, batch: Batch) -> Batch:
    return batch | {"x": view(key, batch["x"])}


def two_views(key: jax.Array, batch: Batch) -> Batch:
    first, second = (view(own, batch["x"]) for own in jax.random.split(key))
    return {"x": first, "other": second}


def networks(key: jax.Array) -> Params:
    sizes = {"encoder": [784, WIDTH], "projector": [WIDTH, 128, 64], "probe": [WIDTH, 10]}
    keys = jax.random.split(key, 3)
    return {name: layers_of(own, sizes[name]) for name, own in zip(sizes, keys, strict=True)}


def apply(params: Params, images: jax.Array) -> dict[str, jax.Array]:
    x = jax.nn.standardize(images.reshape(len(images), -1))
    hidden = jax.nn.standardize(jax.nn.relu(dense(params["encoder"], x)))
    code = dense(params["projector"], hidden)
    code /= jnp.linalg.norm(code, axis=1, keepdims=True)
    return {"code": code, "logits": dense(params["probe"], hidden)}


def contrast(codes: jax.Array, targets: jax.Array) -> jax.Array:
    """The cross-entropy of picking each row's own target (InfoNCE)."""
    similarity = codes @ targets.T / TEMPERATURE
    return jax.nn.logsumexp(similarity, 1) - (codes * targets).sum(1) / TEMPERATURE


def is_probe(path: str, array: jax.Array) -> bool:
    return path.startswith("probe")


def adam(steps: int) -> optax.GradientTransformation:
    return optax.adamw(optax.cosine_decay_schedule(1e-3, steps), weight_decay=0.1)


CLASSIFY = jt.head(jt.losses.cross_entropy(), output=lambda output: output["logits"])


def build(model: jt.Model, steps: int) -> jt.Trainer:
    slow = jt.teacher(jt.averages.exponential(0.99), lambda net, ctx: net(ctx.batch["other"]))
    task = jt.Term(
        lambda ctx: contrast(ctx.output["code"], ctx.features["slow"]["code"]), couples_rows=True
    )
    objective = (
        jt.Objective(task)
        .let("slow", slow)
        .add("probe", CLASSIFY, on="labelled")
        .add("l2", jt.penalties.l2(is_probe), mu=DECAY)
    )
    optimizer = jt.alternate(
        jt.Player(adam(steps), ["task"], lambda path, array: not is_probe(path, array)),
        jt.Player(adam(steps), ["probe", "l2"], is_probe),
    )
    return jt.Trainer(model, objective, optimizer, prepare=two_views)


def contenders(seed: int, x: np.ndarray, y: np.ndarray, epochs: int) -> dict[str, jt.Model]:
    """All start from the same parameters, and see the same 60 labels of each class."""
    rng, (first, key) = np.random.default_rng(seed), jax.random.split(jax.random.key(seed))
    rows = np.concatenate([rng.choice(np.flatnonzero(y == c), 60, False) for c in range(10)])
    labelled, model = {"x": x[rows], "y": y[rows]}, jt.from_function(apply, networks(first))
    sources = {"labelled": jt.Source(labelled, LABELLED_BATCH, prepare=one_view)}
    trainer, options = build(model, epochs * len(x) // BATCH), {"key": key, "progress": False}
    result = jt.fit(trainer, {"x": x}, sources=sources, epochs=epochs, batch_size=BATCH, **options)

    def on_labels(model: jt.Model, objective: jt.Objective, augment: Any) -> jt.Model:
        trainer = jt.Trainer(model, objective, adam(100 * 12), augment=augment)
        return jt.fit(trainer, labelled, epochs=100, batch_size=LABELLED_BATCH, **options).model

    task, fixed = jt.Objective(CLASSIFY), model.freeze(lambda *leaf: not is_probe(*leaf))
    decayed = task.add("l2", jt.penalties.l2(), mu=DECAY)
    return {
        "probe, mean teacher": result.model,
        "probe, random encoder": on_labels(fixed, decayed, one_view),
        "labels alone": on_labels(model, task, None),
        "labels alone, with views": on_labels(model, task, one_view),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FASHION, help="a folder of MNIST-format files")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(3))
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--tune", action="store_true", help="score 10,000 training rows instead")
    arguments = parser.parse_args()
    (x, y), (test_x, test_y) = (read_images(arguments.data, split) for split in ("train", "t10k"))
    if arguments.tune:
        x, y, test_x, test_y = x[:50_000], y[:50_000], x[50_000:], y[50_000:]
    x, test_x, scores = x / np.float32(255), test_x / np.float32(255), {}
    for seed in arguments.seeds:
        for name, model in contenders(seed, x, y, arguments.epochs).items():
            guess = jt.predict(model, test_x)["logits"].argmax(1)
            scores.setdefault(name, []).append((guess == test_y).mean())
            print(f"seed {seed}, {name}: {scores[name][-1]:.4f}", flush=True)
    for name, each in scores.items():
        print(f"{name:28}{np.mean(each):.3f} ± {np.std(each):.3f}")


if __name__ == "__main__":
    main()
