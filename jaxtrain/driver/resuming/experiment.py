"""The record of what a run is, which each checkpoint stores. Its keys are part of the format.

setup      the call's plain settings, which are also ``result.setup``
settings   those of early stopping and validation
data       a fingerprint of each data set
passes     a checksum of all that has been read of each stream in one pass
start      checksums of the arrays that training began with
given      the arrays of the state that the call sets, and that training does not learn
callbacks  the period and the first memory of each callback that could steer the run
code       digests of the traced step, of its parts, and of what gives them their initial values
functions  checksums of the Python functions that run outside the step
batch      the shapes at which the step was traced
libraries  the versions that traced it
"""

import contextlib
import dataclasses
import functools
import json
import math
import sys
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.closures import contents_of
from jaxtrain.core.digests import WHOLE, digests
from jaxtrain.core.model import in_own_dtypes
from jaxtrain.core.pytrees import named_leaves, shapes_of
from jaxtrain.core.state import TrainState, live_model
from jaxtrain.core.step.solver import Solver
from jaxtrain.core.step.stages import Stages, TrainerFields, model_of
from jaxtrain.core.terms.objective import constant_weight
from jaxtrain.data.draws import Draws
from jaxtrain.data.feed import Feed
from jaxtrain.devices.checksums import array_checksums, whole_checksum
from jaxtrain.devices.placement import Placement
from jaxtrain.driver.callbacks.events import acting_hooks, by_name, may_steer, words_of
from jaxtrain.driver.evaluation.stopper import Stopper
from jaxtrain.driver.extensions.base import Extension
from jaxtrain.driver.options import Options
from jaxtrain.driver.plan import Plan
from jaxtrain.driver.stepping.training import Training
from jaxtrain.setup.datasets import Datasets
from jaxtrain.setup.new_stage import definitions_of
from jaxtrain.setup.start import Start
from jaxtrain.setup.validation import validation_sets

Experiment: TypeAlias = dict[str, dict[str, Any]]  # JSON values
_LIBRARIES = ("jax", "optax", "flax", "equinox", "keras")


def call_setup(
    trainer: TrainerFields,
    options: Options,
    feed: Feed,
    stopper: Stopper,
    extensions: Sequence[Extension],
) -> dict[str, Any]:
    """Return the part of ``setup`` that is known before the data is read."""
    objective, stop = trainer.objective, options.stop
    frozen = (options.state or trainer.model).frozen
    is_saved = frozen is not None and options.run_dir is not None
    return {
        "key": np.asarray(jax.random.key_data(options.key)).tolist(),
        "rows": feed.rows,
        "batch_size": feed.batch_size,
        "feed": feed.settings(),
        "shuffle": bool(options.shuffle),
        "balanced": bool(options.balanced),
        "extensions": {each.name: each.facts for each in extensions if each.facts is not None},
        "terms": list(objective.terms),
        "sources": {
            name: term.view.source for name, term in objective.terms.items() if term.view.source
        },
        "mu": {
            name: {setting: float(value) for setting, value in controller.settings.items()}
            for name, controller in objective.controllers.items()
        },
        "task_weight": constant_weight(objective, "task"),
        "reduction": objective.reduction,
        "metrics": list(trainer.metrics),
        "preprocess": model_of(trainer).preprocess_fn is not None,
        "augment": trainer.augment is not None,
        "average": trainer.average is not None,
        "accumulate": trainer.accumulate,
        "precision": trainer.precision,
        "frozen_checksum": whole_checksum(frozen) if is_saved else None,
        "validation_sets": list(validation_sets(options.valid)),
        "monitor": stopper.monitor,
        "mode": stop and (stop.mode or "min"),
        "smoothing": stop and float(stop.smoothing),
        "start_step": options.state and int(options.state.step),
    } | ({"trainable": flags} if (flags := trainer.model.rules.trainable) else {})


def data_setup(data: Datasets, start: Start) -> dict[str, Any]:
    """Return the rest of ``setup``. Unless the batch size is fixed, the shapes may vary too."""
    leaves = named_leaves(data.example)
    shapes = {name: list(leaf.shape[1:]) for name, leaf in leaves.items()}
    return {
        "columns": data.train.columns,
        "row_keys": start.state.row_keys,
        "data_keys": list(leaves),
        "data_shapes": shapes if data.train.batch_size else {},
        "source_feeds": {name: source.settings() for name, source in start.sources.items()},
    }


def experiment_of(plan: Plan, setup: dict[str, Any], stored: Experiment) -> Experiment:
    """Describe this call. ``stored`` is the record of the run that it resumes, or empty."""
    options, data, start, training, stopper, extensions, *_ = plan
    state, stages = start.state, training.programs.stages
    fingerprints = {name: feed.fingerprint() for name, feed in data.feeds.items()}
    fingerprints |= {f"source/{name}": each.fingerprint() for name, each in start.sources.items()}
    fingerprints |= {
        f"extension/{e.name}": {"checksums": e.contents} for e in extensions if e.contents
    }
    given = given_arrays(stages.solver, state)
    if options.mean_weight is None and not data.train.reads_whole:
        del given["mean_weight"]
    if not data.train.reads_whole:
        given = {path: a for path, a in given.items() if not path.startswith("mask_means/")}
    optimizer = [
        a for path, a in named_leaves({"opt_state": state.opt_state}).items() if path not in given
    ]
    params = in_own_dtypes(live_model(stages.loss.model, state)).params
    arrays = {"params": params, "model_state": state.model_state, "opt_state": optimizer}
    arrays |= {} if start.is_partial else {"statistics": state.statistics}
    if old := options.state:
        learnt = [term._replace(frozen=None) for _, term in sorted(old.terms.items())]
        arrays["state"] = old.rate_scale, old.mu, old.controllers, learnt, old.average
    # A resumed stream is not read for its own mean weight, so that cannot be compared.
    own_weight = {} if data.train.rows else {"has_mean_weight": options.mean_weight is not None}
    callbacks = {name: each for name, each in by_name(options.callbacks).items() if may_steer(each)}
    record = {
        "setup": setup,
        "settings": _settings(options, stopper) | own_weight,
        "data": fingerprints,
        "start": {name: whole_checksum(tree) for name, tree in arrays.items()},
        "given": _numbers_or_checksums(given),
        "callbacks": {
            name: {
                "every": int(each.every),
                "memory": dict(each.memory),
                "monitor": each.traits.monitor,
                "steers": bool(words_of(each) & {"Stop", "replace", "undo"}),
            }
            for name, each in callbacks.items()
        },
        "functions": data.train.runtime.hosts.exchange(_function_checksums(training, options))[0],
        "libraries": _libraries(training.programs.placement),
    }
    record |= _code(training, start, data.example, stored.get("batch", {}))
    record = json.loads(json.dumps(record, default=str))
    # What a resumed stream cannot show again stays as it was stored.
    return record | {kind: stored.get(kind, {}) | record[kind] for kind in ("start", "given")}


def to_be_saved(
    plan: Plan, experiment: Experiment, stored: Experiment, is_changed: bool
) -> Callable[[], Experiment]:
    """Return a function that gives the record of the run as it stands, for each checkpoint.

    The run's initial values stay those that it began with. A variable that changes while it trains,
    such as a list that a callback fills, is no setting of it and is left out.
    """
    options, data, _, training, *_ = plan  # the result must not keep the first state alive
    began = {} if dependencies_changed(stored, experiment) else stored.get("start", {})
    kept = began.keys() & {"params", "model_state"} if is_changed else began
    record = experiment | {"start": experiment["start"] | {name: began[name] for name in kept}}

    def current() -> Experiment:
        now = _function_checksums(training, options)
        record["functions"] = {
            name: dict(sorted(own.items() & now.get(name, {}).items()))
            for name, own in record["functions"].items()
        }
        passes = {} if is_changed else dict(stored.get("passes", {}))
        for name, feed in data.feeds.items():
            if own := feed.pass_sum():
                passes[name] = max(list(own), passes.get(name, []), key=lambda each: each[:2])
        return record | {"passes": passes}

    return current


def given_arrays(solver: Solver, state: TrainState) -> dict[str, jax.Array]:
    """Return the arrays that the call sets, by their paths in the state."""
    frozen = {name: {"frozen": term.frozen} for name, term in state.terms.items()}
    means = {n: getattr(state, n) for n in ("mean_weight", "source_mean_weights", "mask_means")}
    given = named_leaves(means | {"terms": frozen})
    settings = named_leaves(state.opt_state)
    return given | {
        f"opt_state/{path}": settings[path] for path in solver.setting_paths(state.opt_state)
    }


def _code(training: Training, start: Start, example: Batch, stored: dict[str, Any]) -> Experiment:
    state, layout = start.state, shapes_of(example)
    shapes = {name: [list(a.shape), a.dtype.name] for name, a in named_leaves(layout).items()}
    if not training.feed.batch_size and stored != shapes and stored.keys() == shapes.keys():
        shapes = stored  # a stream's batches may vary in shape, and a program with them
        leaves = [jax.ShapeDtypeStruct(*shapes[name]) for name in named_leaves(layout)]
        example = jax.tree.unflatten(jax.tree.structure(layout), leaves)
    code = digests(training.program(state, example))
    # Initial values that are measured vary with the devices and with a stream's position, so their
    # functions are compared. So are those of preprocess, if a resumed run will not fit it again.
    kinds = "term/", "mu/", *["preprocess"] * (not training.feed.rows)
    sources = {name: source.checked_rows() for name, source in start.sources.items()}
    inits = definitions_of(training.programs, state, example | sources, kinds).digests()
    code["inits"] = f"{zlib.crc32(json.dumps(inits, sort_keys=True).encode()):08x}"
    with contextlib.suppress(Exception):  # a run without validation need not work in this mode
        traced = training.programs.compiled(_evaluation).trace(state, training.draws, example)
        code["evaluation"] = digests(traced.jaxpr)[WHOLE]
    return {"code": code, "batch": shapes}


def _function_checksums(training: Training, options: Options) -> dict[str, dict[str, int]]:
    callbacks, metrics = by_name(options.callbacks), training.programs.trainer.metrics
    roots = {f"callback/{n}": acting_hooks(c) for n, c in callbacks.items() if may_steer(c)}
    roots |= {f"metric/{n}": {"finish": each.finish} for n, each in metrics.items() if each.finish}
    for name, each in training.programs.scorers.pass_metrics.items():
        roots[f"metric/{name}"] = {n: getattr(each, n) for n in ("value", "over_pass", "view")}
    roots |= {"reweight": {"fn": options.reweight.fn}} if options.reweight else {}
    return {name: contents_of(own).checksums for name, own in roots.items()}


def _evaluation(stages: Stages, state: TrainState, draws: Draws, batch: Batch) -> Any:
    batch = batch | draws(stages.loss.model, state)[1]
    return stages.evaluate(live_model(stages.loss.model, state), state, batch, state.key).sums


def _settings(options: Options, stopper: Stopper) -> dict[str, Any]:
    """When to validate is a choice of logging, unless something acts on the result."""
    is_watched = options.stop or any(c.traits.monitor for c in by_name(options.callbacks).values())
    settings = {"stop.monitor_probe": stopper.probe()}
    for prefix, holder in {"stop": options.stop, "valid": is_watched and options.valid}.items():
        for field in dataclasses.fields(holder) if holder else ():
            if field.name not in ("monitor", "mode", "data", "keep_predictions"):
                settings[f"{prefix}.{field.name}"] = np.asarray(getattr(holder, field.name)).item()
    return settings


def _numbers_or_checksums(arrays: dict[str, jax.Array]) -> dict[str, float]:
    def is_number(array: jax.Array) -> bool:
        return array.ndim == 0 and array.dtype.kind in "fiub" and math.isfinite(array)

    pairs = zip(arrays.items(), array_checksums(arrays.values()), strict=True)
    return {path: float(array) if is_number(array) else crc for (path, array), crc in pairs}


def changed_libraries(then: Experiment, now: Experiment) -> set[str]:
    """Return the names of those in other versions. Python and the platform count among them."""
    stored = then.get("libraries", {})
    return {name for name, own in stored.items() if now["libraries"].get(name, own) != own}


def dependencies_changed(then: Experiment, now: Experiment) -> bool:
    """Whether the same code can give other initial values, as it does under another JAX."""
    return bool(changed_libraries(then, now) - {"jaxtrain"})


def _libraries(placement: Placement) -> dict[str, str]:
    versions = {name: sys.modules[name].__version__ for name in _LIBRARIES if name in sys.modules}
    python = "{}.{}".format(*sys.version_info)
    return versions | {"jaxtrain": _own_version(), "python": python, "platform": placement.platform}


@functools.cache
def _own_version() -> str:
    """With a checksum of the source, since installs from a repository share a number."""
    source = b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[2].rglob("*.py"))))
    return f"{sys.modules['jaxtrain'].__version__}+{zlib.crc32(source):08x}"
