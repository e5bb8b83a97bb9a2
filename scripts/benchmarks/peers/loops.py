"""Training loops as people write them. Each yields a mean loss for every epoch."""

import itertools
import os

import numpy as np


def jax_step(layers):
    import jax
    import jax.numpy as jnp
    import optax

    shapes = (
        list(itertools.pairwise(layers)) if layers else [(3, 3, 1, 16), (3, 3, 16, 32), (1568, 10)]
    )
    keys = jax.random.split(jax.random.key(0), len(shapes))
    init = jax.nn.initializers.lecun_normal()
    params = [(init(k, s), jnp.zeros(s[-1])) for k, s in zip(keys, shapes, strict=False)]
    opt = optax.adam(1e-3)

    def forward(params, x):
        for w, b in params[:-1]:
            if w.ndim == 2:
                x = jax.nn.relu(x @ w + b)
                continue
            dims = ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=dims)
            window = (1, 2, 2, 1)
            x = jax.lax.reduce_window(
                jax.nn.relu(x + b), -jnp.inf, jax.lax.max, window, window, "VALID"
            )
        return x.reshape(len(x), -1) @ params[-1][0] + params[-1][1]

    def loss_fn(params, x, y):
        logits = forward(params, x)
        task = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
        return task + 1e-3 * jnp.mean(logits**2)

    def step(state, x, y):
        params, opt_state = state
        loss, grads = jax.value_and_grad(loss_fn)(params, x, y)
        updates, opt_state = opt.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), loss

    return (params, opt.init(params)), step


def hand_loop(x, y, batch, layers):
    """What most people write: one jitted step per batch, sliced on the host."""
    import jax

    state, step = jax_step(layers)
    step = jax.jit(step, donate_argnums=0)
    while True:
        losses = []
        for rows in np.random.permutation(len(x)).reshape(-1, batch):
            state, loss = step(state, x[rows], y[rows])
            losses.append(loss)
        yield float(np.mean(jax.device_get(losses)))


def hand_scan(x, y, batch, layers):
    """What an expert writes: data on the device, a whole epoch in one scan, no features."""
    import jax

    state, step = jax_step(layers)
    x, y = jax.device_put((x, y))

    def epoch(state, x, y, order):
        state, losses = jax.lax.scan(lambda s, rows: step(s, x[rows], y[rows]), state, order)
        return state, losses.mean()

    epoch = jax.jit(epoch, donate_argnums=0)
    while True:
        state, loss = epoch(state, x, y, np.random.permutation(len(x)).reshape(-1, batch))
        yield float(loss)


def flax_nnx(x, y, batch, layers):
    """The loop that Flax's guides teach: nnx.jit, nnx.Optimizer and nnx.MultiMetric."""
    import jax.numpy as jnp
    import optax
    from flax import nnx

    rngs = nnx.Rngs(0)
    if layers:
        parts = [
            p
            for a, b in itertools.pairwise(layers)
            for p in (nnx.Linear(a, b, rngs=rngs), nnx.relu)
        ][:-1]
    else:

        def pool(h):
            return nnx.max_pool(nnx.relu(h), (2, 2), (2, 2))

        parts = [
            nnx.Conv(1, 16, (3, 3), rngs=rngs),
            pool,
            nnx.Conv(16, 32, (3, 3), rngs=rngs),
            pool,
            lambda h: h.reshape(len(h), -1),
            nnx.Linear(1568, 10, rngs=rngs),
        ]
    model = nnx.Sequential(*parts)
    opt = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))

    @nnx.jit
    def step(model, opt, metrics, x, y):
        def loss_fn(model):
            logits = model(x)
            task = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
            return task + 1e-3 * jnp.mean(logits**2)

        loss, grads = nnx.value_and_grad(loss_fn)(model)
        metrics.update(loss=loss)
        opt.update(model, grads)

    while True:
        metrics.reset()
        for rows in np.random.permutation(len(x)).reshape(-1, batch):
            step(model, opt, metrics, x[rows], y[rows])
        yield float(metrics.compute()["loss"])


def keras_fit(x, y, batch, layers, steps_per_execution=1):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    from keras import layers as kl
    from keras import ops

    if layers:
        parts = [kl.Dense(n, "relu") for n in layers[1:-1]]
    else:
        parts = [
            kl.Conv2D(16, 3, padding="same", activation="relu"),
            kl.MaxPool2D(),
            kl.Conv2D(32, 3, padding="same", activation="relu"),
            kl.MaxPool2D(),
            kl.Flatten(),
        ]
    model = keras.Sequential([keras.Input(x.shape[1:]), *parts, kl.Dense(10)])

    def loss(y, logits):
        task = keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)
        return task + 1e-3 * ops.mean(logits**2, axis=-1)

    model.compile(keras.optimizers.Adam(1e-3), loss, steps_per_execution=steps_per_execution)
    while True:
        yield model.fit(x, y, batch_size=batch, verbose=0).history["loss"][0]


def keras_fused(x, y, batch, layers):
    return keras_fit(x, y, batch, layers, steps_per_execution=50)


def torch_parts(x, y, layers):
    import torch
    from torch import nn

    if layers:
        parts = [p for a, b in itertools.pairwise(layers) for p in (nn.Linear(a, b), nn.ReLU())][
            :-1
        ]
    else:
        x = x.transpose(0, 3, 1, 2).copy()
        parts = [
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(1568, 10),
        ]
    model = nn.Sequential(*parts)

    def loss_fn(x, y):
        logits = model(x)
        return nn.functional.cross_entropy(logits, y) + 1e-3 * logits.square().mean()

    opt = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    return torch.from_numpy(x), torch.from_numpy(y).long(), model, loss_fn, opt


def torch_loop(x, y, batch, layers):
    """A tight PyTorch loop: tensors indexed directly, fused Adam."""
    import torch

    x, y, _, loss_fn, opt = torch_parts(x, y, layers)
    while True:
        losses = []
        for rows in torch.randperm(len(x)).view(-1, batch):
            opt.zero_grad()
            loss = loss_fn(x[rows], y[rows])
            loss.backward()
            opt.step()
            losses.append(loss.detach())
        yield float(torch.stack(losses).mean())


def lightning_fit(x, y, batch, layers):
    """Lightning with its logger, bar and checkpoints off, fed whole batches."""
    import lightning
    import torch

    x, y, model, loss_fn, opt = torch_parts(x, y, layers)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, rows):
            loss = loss_fn(x[rows], y[rows])
            self.log("loss", loss, on_step=False, on_epoch=True, batch_size=batch)
            return loss

        def configure_optimizers(self):
            return opt

    quiet = dict(
        logger=False,
        enable_progress_bar=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    while True:
        trainer = lightning.Trainer(max_epochs=1, **quiet)
        order = torch.randperm(len(x)).view(-1, batch)
        trainer.fit(Module(), torch.utils.data.DataLoader(order, batch_size=None))
        yield float(trainer.callback_metrics["loss"])


PEERS = {
    f.__name__: f
    for f in (hand_loop, hand_scan, flax_nnx, keras_fit, keras_fused, torch_loop, lightning_fit)
}
