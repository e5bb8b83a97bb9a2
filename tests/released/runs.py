"""The calls that wrote the run directories beside this file. Never write those again.

`format1` was written by commit 4fec227, `format2` and `format2-frozen` by the first commit of that
format, `format2-schedule-free` and `format2-sharded` by version 0.1.0, and `format3` and
`format3-players` by version 0.2.0. To record new samples with the code at hand:

    python -m tests.released.runs FOLDER
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxtrain as jt

OPTIONS = {"key": jax.random.key(7, impl="threefry2x32"), "progress": False}
MID_EPOCH = 7  # the step at which the stored run directories of `images` stopped


def waves(*shape, phase=0.0):
    """Irregular numbers that depend on no library's generator."""
    return np.sin(phase + np.arange(np.prod(shape)) ** 2.0).reshape(shape).astype(np.float32)


def network(inputs, outputs):
    """It has dropout and a running mean."""

    def apply(params, state, x, key, train):
        hidden = jnp.tanh(x.reshape(len(x), -1) @ params["in"])
        mean = hidden.mean(0, keepdims=True) if train else state["mean"]
        hidden = hidden - mean
        if train:
            hidden = jnp.where(jax.random.bernoulli(key, 0.75, hidden.shape), hidden / 0.75, 0)
            state = {"mean": 0.9 * state["mean"] + 0.1 * mean}
        return hidden @ params["out"], state, {"hidden": hidden}

    params = {"in": waves(inputs, 6) / 2, "out": waves(6, outputs, phase=1) / 2}
    return jt.Model(apply, params, {"mean": np.zeros((1, 6), np.float32)})


def remember_periods(event):
    event.memory["periods"].append(event.period["train/task"])
    return event.state.replace(rate_scale=1 / (1 + sum(event.memory["periods"]) / 20))


def unweighted():
    """The samples' ``normalize`` counted all rows equally."""
    scaled = jt.preprocess.normalize(axis=0)
    return jt.Preprocess(lambda data: scaled.init({"x": data["x"]}), scaled.apply)


def images(preprocess=None, **options):
    """Shuffling, dropout, augmentation, sources, accumulation, and all that is between steps."""
    x = waves(40, 4, 4)
    data = {"x": x, "y": (x[:, 0].sum(1) > 0).astype(np.int32), "weight": 2 + waves(40, phase=2)}
    objective = (
        jt.Objective(jt.losses.cross_entropy(0.1))
        .add("l2", jt.penalties.l2(), jt.mu.target(12.0, every=4))
        .add("calm", jt.penalties.spectral_decoupling(), jt.mu.warmup(0.1, 6), on="unlabelled")
    )
    trainer = jt.Trainer(
        network(16, 2),
        objective,
        jt.optimizers.adam(0.02),
        metrics={"accuracy": jt.metrics.accuracy(), "auc": jt.metrics.auc()},
        preprocess=preprocess or unweighted(),
        augment=jt.augment.chain(jt.augment.flip(), jt.augment.shift(1)),
        accumulate=2,
        average=jt.averages.exponential(0.5),
    )
    return jt.fit(
        trainer,
        data,
        valid=jt.Validation(data, every_steps=4, before=True),
        sources={"unlabelled": jt.Source({"x": waves(10, 4, 4, phase=3)}, batch_size=4)},
        epochs=4,
        batch_size=8,
        stop=jt.EarlyStopping("valid/task", "min", threshold=0.66, extra_epochs=1),
        reweight=jt.reweighting.by_label(0.5),
        gradients=3,
        callbacks=[jt.Callback(on_step=remember_periods, every=3, memory={"periods": []})],
        **OPTIONS | options,
    )


TUNED = {"base": np.zeros((4, 4096), np.float32), "head": np.zeros((), np.float32)}


def tuner(rate=0.5):
    """It has a frozen array that is large enough to be stored apart from the checkpoints."""
    params = TUNED | {"base": waves(4, 4096)}
    model = jt.from_function(lambda p, x: p["head"] + (x @ p["base"]).sum(1), params)
    model = model.freeze(lambda path, array: path == "base")
    return jt.Trainer(model, jt.Objective(jt.losses.squared_error()), optax.sgd(rate))


def frozen(rate=0.5, **options):
    return jt.fit(tuner(rate), (np.zeros((1, 4)), [1.0]), **{"epochs": 1} | OPTIONS | options)


def square_base():
    return (np.arange(128**2) % 7).reshape(128, 128).astype(np.float32)


def on_base(base):
    model = jt.from_function(
        lambda p, x: p["head"] + (x @ p["base"])[:, 0], {"base": base, "head": 0.0}
    )
    model = model.freeze(lambda path, array: path == "base")
    return jt.Trainer(model, jt.Objective(jt.losses.squared_error()), optax.sgd(0.25))


def sharded(base=None, **options):
    """Its frozen base is stored in shards, and each step covers half of the way from 0 to 1."""
    trainer = on_base(square_base() if base is None else base)
    options = {"epochs": 1, "devices": jax.devices()[:4], "shard_params": True} | options
    return jt.fit(trainer, (np.zeros((4, 128)), np.ones(4)), **OPTIONS | options)


def schedule_free(rate=0.05, **options):
    """One number goes from 0 towards 10. The optimizer trains one point and returns another."""
    model = jt.from_function(lambda p, x: p["w"] + x, {"w": 0.0})
    optimizer = optax.contrib.schedule_free_sgd(rate, b1=0.5)
    trainer = jt.Trainer(model, jt.Objective(jt.losses.squared_error()), optimizer)
    return jt.fit(trainer, ([0.0], [10.0]), **{"epochs": 3} | OPTIONS | options)


def players(**options):
    """``a`` halves its way to a fixed teacher's 8, and every second step ``b`` that to a's mean."""
    model = jt.from_function(lambda p, x: p["a"] + x, {"a": 0.0, "b": 0.0})
    objective = (
        jt.Objective(lambda ctx: (ctx.output - ctx.features["fixed"]) ** 2)
        .let("fixed", jt.teacher(jt.from_function(lambda p, x: p + x, 8.0)))
        .let("slow", jt.teacher(jt.averages.equal()))
        .add("follow", lambda ctx: (ctx.params["b"] - ctx.features["slow"]) ** 2)
    )
    optimizer = jt.alternate(
        jt.Player(optax.sgd(0.25), ["task"], lambda path, array: path == "a"),
        jt.Player(optax.sgd(0.25), ["follow"], lambda path, array: path == "b", every=2),
    )
    trainer = jt.Trainer(model, objective, optimizer)
    return jt.fit(trainer, {"x": [0.0]}, **{"epochs": 3} | OPTIONS | options)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    images(run_dir=folder / "run", max_steps=MID_EPOCH)
    frozen(run_dir=folder / "frozen")
    schedule_free(run_dir=folder / "schedule-free")
    sharded(run_dir=folder / "sharded")
    players(run_dir=folder / "players")
