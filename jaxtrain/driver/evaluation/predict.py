"""A model's raw outputs, for any number of rows."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain.core.batch.convert import require_input
from jaxtrain.core.batch.rows import Batch, is_whole, joined, row_count, take, with_row_axis
from jaxtrain.core.batch.whole import holds_whole
from jaxtrain.core.keys import evaluation_key
from jaxtrain.core.model import Model
from jaxtrain.core.pytrees import PyTree
from jaxtrain.data.feed import Feed, FeedRequest
from jaxtrain.data.feeds import open_feed
from jaxtrain.devices.placement import Devices, Placement
from jaxtrain.devices.runtime import Runtime
from jaxtrain.setup.term_checks import model_input


@dataclasses.dataclass(frozen=True, eq=False)
class Pipeline:
    """A model behind a first stage that runs on the host, such as trees."""

    network: Model
    encode: Callable[[Any], PyTree] = dataclasses.field(repr=False)

    def __call__(self, x: Any) -> PyTree:
        return self.network(self.encode(x))


def predict(
    model: Model | Pipeline, x: Any, batch_size: int | None = 1024, *, devices: Devices = None
) -> PyTree:
    """Return the model's raw output for every row of ``x``, in order, as NumPy arrays.

    The output, such as logits, includes no offset or exposure. ``jt.expected`` applies those, and
    returns probabilities or means.

    Args:
        model: A trained model, such as ``result.model``.
        x: The inputs, as an array or a data frame, or as a tuple or dict of them. For inputs that
            are not rows, pass a batch of ``jt.whole``.
        batch_size: The number of rows to compute at once, or None for all of them.
        devices: The devices among which each batch is divided, as in ``jt.fit``.

    >>> jt.predict(model, data["x"], batch_size=32).shape
    (64, 3)
    """
    if isinstance(model, Pipeline):
        x, model = model.encode(x), model.network
    with placed(model, devices) as (model, runtime):
        request = FeedRequest("the input", runtime, model.columns, batch_size=batch_size)
        data = x if isinstance(x, dict) and holds_whole(x) else {"x": x}
        with open_feed(data, request) as feed:
            return take(outputs(model, feed), feed.own_rows)


@contextlib.contextmanager
def placed(model: Any, devices: Devices, beside: PyTree = None) -> Iterator[tuple[Model, Runtime]]:
    """Put a model on its devices and enter their mesh. ``beside`` has any other arrays used."""
    if not isinstance(model, Model):
        raise TypeError(
            f"Expected a jt.Model, such as result.model or trainer.model_at(state), got "
            f"{type(model).__name__}."
        )
    runtime = Runtime.of(devices, (model, beside))
    with runtime.hosts.failing_together():
        model = runtime.placement.state(model)
        with runtime.placement.active():
            yield model, runtime


def outputs(model: Model, feed: Feed, pause: Callable[[], Any] | None = None) -> PyTree:
    """Return the model's outputs on a feed, in order. ``Evaluator.measure`` explains ``pause``."""
    placement, hosts = feed.runtime.placement, feed.runtime.hosts
    parts, feed.pause = [], pause
    for number, batch in enumerate(feed.inputs()):
        (pause or hosts.exchange)()
        require_input(batch)
        with model_input(batch["x"], feed.title):
            parts.append(jax.device_get(_predict(model, batch, number, placement)))
    return joined(parts)


@functools.partial(jax.jit, static_argnums=3)
def _predict(model: Model, batch: Batch, number: int, placement: Placement) -> PyTree:
    output = model.forward(batch["x"], evaluation_key(number), train=False)[0]
    rows = row_count(batch)

    def with_rows(leaf: jax.Array) -> jax.Array:
        leaf = with_row_axis(leaf, rows)
        if leaf.shape[:1] != (rows,):
            raise ValueError(
                f"For {rows} rows the model returned {leaf.shape}, not [rows, ...]. Make it return "
                f"one output for each row, along the first axis."
            )
        return leaf

    return placement.readable(
        jax.tree.map(jnp.atleast_1d if is_whole(batch) else with_rows, output)
    )
