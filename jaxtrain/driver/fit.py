"""``fit``, and what each of its options means."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxtrain.core.model import Model
from jaxtrain.core.state import TrainState
from jaxtrain.core.stopping import EarlyStopping
from jaxtrain.devices.placement import Devices
from jaxtrain.driver import interrupts
from jaxtrain.driver.callbacks.events import Callback
from jaxtrain.driver.options import Options
from jaxtrain.driver.phases import run_phases
from jaxtrain.driver.result import Result
from jaxtrain.reweighting import Reweighting
from jaxtrain.setup.programs import Programs, runtime_of
from jaxtrain.trainer import Trainer, as_trainer


def fit(
    trainer: Trainer,
    train: Any,
    *,
    key: jax.Array,
    epochs: int,
    batch_size: int | None = None,
    valid: Any = None,
    sources: Mapping[str, Any] | None = None,
    shuffle: bool = True,
    balanced: bool = False,
    reweight: Reweighting | None = None,
    stop: EarlyStopping | None = None,
    max_steps: int | None = None,
    max_seconds: float | None = None,
    max_rows: int | None = None,
    callbacks: Sequence[Callback] = (),
    gradients: bool | int = False,
    state: TrainState | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    checkpoint_seconds: float = 60.0,
    mean_weight: float | None = None,
    keep_on_device: bool | None = None,
    devices: Devices = None,
    shard_params: bool = False,
    progress: bool = True,
    allow_changes: bool = False,
) -> Result[Model]:
    """Train a model, and return a ``jt.Result`` that holds it together with its history.

    Args:
        trainer: The ``jt.Trainer`` that holds the model, the objective and the optimizer.
        train: The training data. It is a dict of arrays with equal numbers of rows, such as
            ``{"x": inputs, "y": targets}``, a tuple ``(x, y)``, a stream (any iterable of such
            batches), or a ``jt.Sampler``.
        key: The JAX random key from which all randomness in the run is derived.
        epochs: The maximum number of epochs. For a sampler, an epoch has ``sampler.steps`` steps.
        batch_size: The number of rows in a batch, or None to use all rows in every step. The last
            batch of an epoch may be smaller. Leave it out for a stream or a sampler, which makes
            its own batches.
        valid: The validation data, which is evaluated after each epoch. It is a data set in any
            form that ``train`` takes, a dict of named data sets, or a ``jt.Validation``.
        sources: A dict of the extra data sets that terms name, as with ``Objective.add(on=)``. Each
            is a dict of arrays that every step uses in full, a ``jt.Source``, a ``jt.Sampler``, or
            a function that returns a batch for a random key.
        shuffle: Whether to shuffle the rows before each epoch. A stream is never shuffled.
        balanced: Whether to fill each batch equally from every group in ``train["group"]``. An
            epoch keeps its length, so the rows of small groups are repeated and those of large
            groups are subsampled.
        reweight: A rule from ``jt.reweighting``, which rescales the row weights after each epoch.
        stop: A ``jt.EarlyStopping``, which ends the run when a value stops improving, and makes
            ``result.model`` the best model instead of the last.
        max_steps: The maximum number of steps, including any taken before the run was resumed.
        max_seconds: The time after which this call stops training. It is checked between steps.
        max_rows: For a quick trial, use only a fixed random sample of this many rows from the
            training data and from each validation set. It does not apply to streams or sources.
        callbacks: A list of ``jt.Callback`` objects, which are called in this order.
        gradients: Whether to log each term's gradient norm, its share of the summed norms of the
            weighted gradients, and its cosine with the task's gradient. An integer is the number of
            steps between measurements. True measures every 500 steps, and more often at first.
        state: A state to continue from, such as ``result.state``. Whatever the trainer defines as
            before goes on exactly. An optimizer, an average, a term or a rule for mu that it
            defines differently starts afresh, and so do their schedules. ``epochs``, ``max_steps``
            and the history count from this point.
        run_dir: A directory or a ``gs://`` URL, in which to save the history and checkpoints. If it
            already holds a checkpoint, the run resumes from there.
        checkpoint_every: If given, save a checkpoint in ``run_dir`` at intervals of this many
            steps.
        checkpoint_seconds: Also save a checkpoint when the last one is this many seconds old.
        mean_weight: The typical row weight, by which each step divides the weighted terms. The
            default is the mean over the training data. To find it, a stream that has weights is
            read once before training, so give it for one that has no end.
        keep_on_device: Whether the data's arrays stay on the device, instead of being sent there a
            few batches at a time. By default they stay if they fit.
        devices: A list of devices, or a mesh, among which each batch is divided. To name the mesh's
            axes that divide the rows, give a ``jax.NamedSharding``. The default is the mesh that
            the model or a teacher is on, or else that of ``jax.set_mesh``. If the devices belong
            to several processes, each process gives its own share of the rows.
        shard_params: Whether to also divide the parameters and the optimizer's state among the
            devices.
        progress: Whether to show progress. It is a bar in a terminal or a notebook, and one line
            for each epoch elsewhere.
        allow_changes: Whether the run in ``run_dir`` may continue although this call differs from
            the one that saved it, as in its learning rate or its data. The changes then apply from
            the checkpoint on, and are listed in ``result.setup["changes"]``.

    >>> result = jt.fit(trainer, data, valid=data, key=key, epochs=3, batch_size=16, progress=False)
    >>> result.history["epoch"], result.stop_reason == "epochs"
    ([1, 2, 3], True)
    """
    given = dict(locals())
    options = Options(**{name: given[name] for name in given.keys() & Options.__dataclass_fields__})
    runtime = runtime_of(as_trainer(trainer), state, devices, shard_params)
    programs = Programs.of(trainer, runtime.placement)
    is_joint = runtime.hosts.size > 1
    with interrupts.deferred(run_dir is not None or is_joint, is_joint) as interrupt:
        return run_phases(programs, train, options, runtime, interrupt)
