"""Open a run directory without training."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxtrain.core.batch.frames import as_columns
from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.model import Model, Preprocess, all_params, complement
from jaxtrain.core.pytrees import PyTree, as_arrays, cast_like, named_leaves, require_values, widen
from jaxtrain.core.step.stages import model_of
from jaxtrain.devices.hosts import ALONE, Hosts
from jaxtrain.devices.placement import Placement
from jaxtrain.driver.result import StopReason, Table, as_table
from jaxtrain.store.checkpoint import Checkpoint
from jaxtrain.store.directory import RunDirectory
from jaxtrain.store.errors import RunDirectoryError
from jaxtrain.trainer import Trainer, Unfitted, as_preprocess

# Where the parameters and the model's state are in a checkpoint, by which model is meant.
_PATHS = {
    "best": ("best/params", "best/state"),
    "average": ("state/average/params", "state/average/model_state"),
    "live": ("state/params", "state/model_state"),
    "evaluated": ("evaluated", "state/model_state"),
}


@dataclasses.dataclass(frozen=True, eq=False)
class SavedRun:
    """A run that ``jt.load`` has read, whether it has finished, was killed or is still training.

    Attributes:
        history: The table with one row for each epoch, as in ``jt.Result``.
        validations: The table with one row for each validation.
        best_epoch: The epoch of the best model, counted from 1, or 0 if none was chosen.
        best_step: The step of the best model, or None if none was chosen.
        stop_reason: Why the run ended, or None if its last checkpoint is from the middle of
            training, as when it was killed.
        stop_message: The reason given to ``jt.Stop``, or the message of the error that ended the
            run.
        step: The step of the last checkpoint. The history may reach further.
        setup: The settings of the call of ``fit``, as in ``jt.Result``.
        versions: The versions of the libraries with which the run began.
        params: The trained parameters, as a dict from paths to NumPy arrays. They are available
            without the model's code.

    >>> _ = jt.fit(trainer, data, key=key, epochs=2, run_dir="runs/saved", progress=False)
    >>> sorted(jt.load("runs/saved").params)
    ['b', 'w']
    """

    history: Table = dataclasses.field(repr=False)
    validations: Table = dataclasses.field(repr=False)
    best_epoch: int
    stop_reason: StopReason | None
    stop_message: str
    step: int
    params: dict[str, np.ndarray] = dataclasses.field(repr=False)
    _model: Any = dataclasses.field(repr=False)
    setup: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    best_step: int | None = None
    versions: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def model(self) -> Model:
        """The trained model. It is available only if ``jt.load`` was given ``like``."""
        if self._model is None:
            raise ValueError(
                "A run directory holds arrays but no code. Build the model as you did for "
                "training, and call jt.load(run_dir, model).model."
            )
        return self._model


def load(
    run_dir: str | os.PathLike[str],
    like: Trainer | Model | None = None,
    *,
    preprocess: Preprocess | Callable[[Batch], Batch] | None = None,
) -> SavedRun:
    """Read a run's history and parameters and, if ``like`` is given, its trained model.

    Args:
        run_dir: The directory that was given to ``fit``.
        like: A model that is built as it was for training, with any parameter values, or a trainer
            that holds one. It supplies the code, which a run directory does not hold.
        preprocess: If ``like`` is a model, the ``preprocess`` that it was trained with, if any. The
            fitted statistics, such as the means, are read from the run directory.

    >>> result = jt.fit(trainer, data, key=key, epochs=2, run_dir="runs/load", progress=False)
    >>> saved = jt.load("runs/load", model)
    >>> saved.history["epoch"], saved.model(data["x"]).shape
    ([1, 2], (64, 3))
    """
    if preprocess is not None:
        if not isinstance(like, Model):
            raise TypeError(
                "preprocess= goes with a model, as in jt.load(run_dir, model, preprocess=...). "
                "Leave it out with a trainer, which already holds its preprocessing."
            )
        fitted = as_preprocess(preprocess, like)
        like = like.replace(preprocess_fn=fitted and fitted.apply)
    with (hosts := readers(like)).failing_together():
        run, _ = read_run(RunDirectory(run_dir, hosts), like)
    for name, facts in run.setup["extensions"].items():
        if like is not None and "opened_by" in facts:
            raise RunDirectoryError(
                f"The model in {run_dir} also has {name}. Open it with {facts['opened_by']}."
            )
    return run


def readers(like: Trainer | Model | None) -> Hosts:
    """Return the processes that must load together, because ``like`` is split among them."""
    arrays = jax.tree.leaves(_model_of(like)) if isinstance(like, Trainer | Model) else []
    split = (a for a in arrays if isinstance(a, jax.Array) and not a.is_fully_replicated)
    if all(array.is_fully_addressable for array in split):
        return ALONE
    return Hosts(jax.process_count(), jax.process_index())


def load_history(run_dir: str | os.PathLike[str]) -> SavedRun:
    """Open a run without reading its parameters, as a report of many large runs must."""
    return _opened(RunDirectory(run_dir))[0]


def read_run(directory: RunDirectory, like: Trainer | Model | None) -> tuple[SavedRun, Checkpoint]:
    run, saved = _opened(directory)
    which = saved.record["outcome"]["model"]
    paths = *_PATHS[which], "state/statistics", "state/frozen"
    stored = None if like is None else _stored_model(saved, paths, like, run.setup)
    trained = _on_host(saved, paths[0], stored and stored.params)
    params = _on_host(saved, paths[3], stored and stored.frozen) | trained
    model = None if stored is None or like is None else _placed(stored, like)
    return dataclasses.replace(run, params=params, _model=model), saved


def restore_model(
    saved: Checkpoint, paths: tuple[str, ...], like: Trainer | Model, facts: Mapping[str, Any]
) -> Model:
    """``paths`` locates the parameters, the model's state, the statistics and what is frozen."""
    return _placed(_stored_model(saved, paths, like, facts), like)


def _opened(directory: RunDirectory) -> tuple[SavedRun, Checkpoint]:
    begun = directory.setup() is not None
    if not begun and (directory.path / "study.json").is_file():
        raise RunDirectoryError(
            f"{directory.path} holds a study, which jt.sweep saved. Repeat that call, which "
            f"trains nothing if it had finished, or load one of its runs from the folder 'members'."
        )
    if not begun:
        inside = next((p for p in directory.path.children() if (p / "run.json").is_file()), None)
        repair = "Pass the run_dir that was given to fit."
        if inside:
            repair = f"Pass one of the runs inside it, such as {inside}."
        raise RunDirectoryError(f"{directory.path} holds no run of its own. {repair}")
    saved = directory.latest()
    outcome: dict[str, Any] = saved.record["outcome"]
    rows, changes = directory.tables(saved, beyond=True), saved.record["changes"]
    run = SavedRun(
        **{name: as_table(outcome["columns"][name], rows[name]) for name in rows},
        best_epoch=outcome["best_epoch"],
        stop_reason=outcome["stop_reason"] and StopReason(outcome["stop_reason"]),
        stop_message=outcome.get("error") or saved.record["position"]["stop_message"] or "",
        step=int(saved.under("state/step")[""]),
        params={},
        _model=None,
        setup=saved.record["experiment"]["setup"] | ({"changes": changes} if changes else {}),
        best_step=outcome.get("best_step"),
        versions=directory.versions(),
    )
    return run, saved


def _on_host(saved: Checkpoint, path: str, restored: PyTree) -> dict[str, np.ndarray]:
    """Copies of what has been read already, unless other processes hold parts of that."""
    leaves = named_leaves(restored)
    if leaves and all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves.values()):
        return {name: np.array(leaf) for name, leaf in leaves.items()}
    return saved.under(path)


def _stored_model(
    saved: Checkpoint, paths: tuple[str, ...], like: Trainer | Model, facts: Mapping[str, Any]
) -> Model:
    """Read a model into ``like``, in the stored types: an average is at least float32."""
    if not isinstance(like, Trainer | Model):
        raise TypeError(f"Pass a jt.Trainer or a jt.Model to load into, not {type(like).__name__}.")
    require_values(model := _model_of(like))
    if facts["preprocess"] and model.preprocess_fn is None:
        raise RunDirectoryError(
            "The saved model was trained with preprocess=, and a run directory holds no code. Pass "
            "the same one, as in jt.load(run_dir, model, preprocess=jt.preprocess.normalize()), or "
            "load into a trainer that has it."
        )
    if model.preprocess_fn is not None and not facts["preprocess"]:
        raise RunDirectoryError(
            "The saved model was trained without preprocess=. Load it without one too."
        )
    if isinstance(model.preprocess_fn, Unfitted) and (statistics := saved.names(paths[2])):
        raise RunDirectoryError(
            f"The saved model's preprocessing had fitted {sorted(statistics)}, which a plain "
            f"function would not use. Pass the same preprocess= as in training."
        )
    if problem := model.rules.trainable_mismatch(facts.get("trainable")):
        raise RunDirectoryError(problem)
    frozen = saved.names(paths[3])
    if frozen or model.frozen is not None:  # as the run had it, whatever ``like`` freezes
        model = model.replace(params=all_params(model), frozen=None)
        chosen = {*frozen, *(other for own, other in model.rules.ties if own in frozen)}
        model = model.freeze(lambda path, array: path in chosen) if frozen else model
    stored_like = widen(model.params) if paths[0] == _PATHS["average"][0] else model.params
    return model.replace(
        params=saved.restore(paths[0], stored_like),
        columns=as_columns(facts.get("columns", ())),
        row_keys=tuple(facts.get("row_keys", ())),
        state=saved.restore(paths[1], model.state),
        statistics=saved.under(paths[2]),
        frozen=saved.restore(paths[3], model.frozen),
    )


def _placed(stored: Model, like: Trainer | Model) -> Model:
    """Give a stored model the types, the devices and the layouts of ``like``."""
    model, whole = _model_of(like), all_params(_model_of(like))
    trained = whole if stored.frozen is None else complement(stored.frozen, whole)
    frozen = None if stored.frozen is None else complement(stored.params, whole)
    placement = Placement.of(None, model)
    if placement.mesh:
        like = stored.replace(params=trained, frozen=frozen, state=model.state)
        stored = placement.returned(placement.state(stored, like), placement.home)
    else:
        stored = jax.device_put(stored)
    return stored.replace(params=cast_like(stored.params, as_arrays(trained)))


def _model_of(like: Trainer | Model) -> Model:
    return like if isinstance(like, Model) else model_of(like)
