"""Train a network over trees, and open such a run again."""

import dataclasses
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxtrain.boosting import forest
from jaxtrain.boosting.grower import Grower, RoundReweigher
from jaxtrain.boosting.model import BoostedModel
from jaxtrain.boosting.table import Schema
from jaxtrain.boosting.trees import Trees
from jaxtrain.core.batch.checks import TRAINING
from jaxtrain.core.batch.convert import as_mapping
from jaxtrain.core.batch.frames import check_pandas_alignment
from jaxtrain.core.keys import host_generator
from jaxtrain.core.model import Model
from jaxtrain.core.pytrees import checksum
from jaxtrain.core.step.optax_adapter.adapter import as_solver
from jaxtrain.core.step.stages import model_of
from jaxtrain.core.terms.scorers import Scorers
from jaxtrain.data.feeds import is_arrays
from jaxtrain.data.order import clamp_batch_size
from jaxtrain.devices.placement import Placement
from jaxtrain.devices.runtime import Runtime
from jaxtrain.driver import interrupts
from jaxtrain.driver.callbacks.events import by_name
from jaxtrain.driver.evaluation.predict import predict
from jaxtrain.driver.load import SavedRun, read_run
from jaxtrain.driver.options import Options
from jaxtrain.driver.phases import run_phases
from jaxtrain.driver.result import Result
from jaxtrain.driver.resuming.checkpoints import EXTENSIONS
from jaxtrain.driver.stepping.nonfinite import NonFiniteError
from jaxtrain.setup.programs import Programs
from jaxtrain.setup.validation import validation_sets, validation_title
from jaxtrain.store.directory import RunDirectory
from jaxtrain.store.errors import RunDirectoryError, SaveError
from jaxtrain.trainer import Trainer, as_trainer

_NOT_OFFERED = {"sources", "balanced", "max_rows", "state", "keep_on_device", "devices"}


def fit(
    trainer: Trainer, train: Any, *, trees: Trees, key: jax.Array, epochs: int, **fit_options: Any
) -> Result[BoostedModel]:
    """Train a network together with gradient-boosted trees that compute its input.

    Steps of the network alternate with boosting rounds. The input of ``trainer.model`` is the
    trees' raw scores, called margins, which have the shape ``[rows, trees.columns]`` and start
    at 0. The data's ``x`` is a table that may hold NaN and, if it is a pandas DataFrame, text and
    categories.

    The other options are those of ``jt.fit`` for arrays on one device. ``result.model`` is a
    ``BoostedModel``, and the history has the extra column ``rounds``.

    >>> network = jt.from_function(lambda w, margins: margins @ w, np.eye(2, 3))
    >>> result = jt.boosting.fit(
    ...     trainer.replace(model=network), data, trees=jt.boosting.Trees(columns=2, every=2),
    ...     key=key, epochs=3, batch_size=16, progress=False,
    ... )
    >>> result.history["rounds"]
    [2, 4, 6]
    """
    _check(as_trainer(trainer), trees, fit_options)
    options = Options(key=key, epochs=epochs, keep_on_device=True, **fit_options)
    valid_sets = validation_sets(options.valid)
    titles = [TRAINING, *map(validation_title, valid_sets)]
    sets = [_as_rows(data) for data in (train, *valid_sets.values())]
    schema = Schema.of(sets[0]["x"])
    tables = [schema.encode(data["x"], title) for data, title in zip(sets, titles, strict=True)]
    train, *valid = (
        data | {"x": np.zeros((len(table), trees.columns), np.float32)}
        for data, table in zip(sets, tables, strict=True)
    )
    seed = int(host_generator(options.key, "trees", 0).integers(2**20))
    reweigher = RoundReweigher(options.reweight) if options.reweight else None
    grower = Grower(trees, schema, forest.Forest(trees, schema, tables, seed), reweigher)
    if options.run_dir is not None:
        names = ["train", *(f"valid/{name}" for name in valid_sets)]
        grower.contents = dict(zip(names, map(checksum, tables), strict=True))
    trainer = _warming_up(trainer, trees, len(tables[0]), options.batch_size)
    del tables
    raw = dict(zip(valid_sets, sets[1:], strict=True))
    named = dict(zip(valid_sets, valid, strict=True)) or None
    plan = dataclasses.replace(options.valid, data=named)
    options = dataclasses.replace(options, valid=plan, reweight=None)

    def with_trees(result: Result) -> Result:
        booster = forest.opened(grower.forest.saved(), grower.rounds_at(result.best_step))
        model = BoostedModel.of(result.model, booster)
        predictions = {name: predict(model, raw[name]["x"]) for name in result.predictions}
        return dataclasses.replace(result, model=model, predictions=predictions)

    programs = Programs.of(trainer, Placement())
    extensions = [grower, reweigher] if reweigher else [grower]
    try:
        with interrupts.deferred(options.run_dir is not None) as interrupt:
            result = run_phases(programs, train, options, Runtime(), interrupt, extensions)
    except (NonFiniteError, SaveError) as error:
        error.result = error.result and with_trees(error.result)
        raise
    if grower.forest.rounds and not grower.has_pulled:
        raise ValueError(
            "The loss had no gradient with respect to the trees' output, so every tree is 0. That "
            "output starts at 0, where ReLU units without a bias are flat. Use tanh, or add the "
            "network's input to its output."
        )
    return with_trees(result)


def load(run_dir: str | os.PathLike[str], like: Trainer | Model) -> SavedRun:
    """Read a run directory as ``jt.load`` does, but with a ``BoostedModel`` as its ``.model``.

    ``like`` is a trainer or a model with the same network as the run's.

    >>> small = trainer.replace(model=jt.from_function(lambda w, m: m @ w, np.eye(1, 3)))
    >>> options = {"key": key, "epochs": 2, "run_dir": "runs/trees", "progress": False}
    >>> _ = jt.boosting.fit(small, data, trees=jt.boosting.Trees(), **options)
    >>> jt.boosting.load("runs/trees", small).model(data["x"]).shape
    (64, 3)
    """
    run, saved = read_run(RunDirectory(run_dir), like)
    kept = saved.under(f"{EXTENSIONS}/{Grower.name}")
    if not kept:
        raise RunDirectoryError(f"The run in {run_dir} has no trees. Open it with jt.load.")
    is_best = saved.record["outcome"]["model"] == "best"
    booster = forest.opened(kept["booster"], int(kept["best_rounds"]) if is_best else None)
    return dataclasses.replace(run, _model=BoostedModel.of(run.model, booster))


def _check(trainer: Trainer, trees: Any, options: dict[str, Any]) -> None:
    if not isinstance(trees, Trees):
        raise TypeError(f"trees must be a jt.boosting.Trees(...), got {trees!r}.")
    for name in sorted(options.keys() & _NOT_OFFERED):
        raise TypeError(f"jt.boosting.fit takes no {name}=: it trains on all rows, on one device.")
    if any(each.traits.saves_model for each in by_name(options.get("callbacks", ())).values()):
        raise ValueError("snapshots would save the network without its trees. Use run_dir.")
    sources = Scorers(trainer.objective, trainer.metrics).sources
    if model_of(trainer).preprocess_fn or trainer.augment or trainer.prepare or sources:
        raise ValueError(
            "The trees read 'x' as it is and the network sees only their output, so preprocess=, "
            "augment=, prepare= and terms with on= do not apply. Leave them out."
        )
    if trainer.combine or not as_solver(trainer.optimizer).lowers_the_sum:
        raise ValueError(
            "The trees follow the gradient of the summed loss, so combine= or jt.alternate would "
            "apply only to the network. Leave it out."
        )
    margins = jax.ShapeDtypeStruct((2, trees.columns), jnp.float32)
    try:
        jax.eval_shape(trainer.model, margins)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The network must take the trees' margins, [rows, {trees.columns}], not the raw "
            f"features. Make its input as wide as Trees(columns=). It failed with: {error}"
        ) from error


def _as_rows(data: Any) -> dict[str, Any]:
    if not is_arrays(data):
        raise TypeError("Trees need all rows at once. Pass arrays or frames, as (x, y) or a dict.")
    data = as_mapping(data)
    check_pandas_alignment(data)
    return data


def _warming_up(trainer: Trainer, trees: Trees, rows: int, batch_size: int | None) -> Trainer:
    if not trees.warmup_epochs:
        return trainer
    steps = trees.warmup_epochs * -(-rows // clamp_batch_size(batch_size, rows))
    optimizer = optax.with_extra_args_support(trainer.optimizer)
    held = optax.conditionally_mask(optimizer, lambda step: step >= steps)
    return trainer.replace(optimizer=held)
