"""The third phase of a run: take up a saved run, if this call is the same experiment.

A finished run is returned only if the call is shown to be the same. An unfinished one continues
unless the call is shown to be another. Anything else is refused, unless changes are allowed.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.pytrees import PyTree, as_arrays, named_leaves
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.stages import Stages
from jaxtrain.data.position import Position
from jaxtrain.devices.placement import Placement
from jaxtrain.driver.evaluation.stopper import Stopper
from jaxtrain.driver.plan import Plan
from jaxtrain.driver.result import Result
from jaxtrain.driver.resuming.differences import Difference, differences, later_differences
from jaxtrain.driver.resuming.experiment import Experiment
from jaxtrain.driver.stepping.training import Training
from jaxtrain.store.checkpoint import Checkpoint
from jaxtrain.store.directory import RunDirectory
from jaxtrain.store.errors import RunDirectoryError
from jaxtrain.store.location import Location

_MOST_REPLAY_SECONDS = 60
_OPTIMIZER = "opt_state"


class Resumed(NamedTuple):
    """Where a run goes on.

    Attributes:
        record: The checkpoint's JSON values for the position, the history and the callbacks.
        changes: All changes that the run has had, as ``result.setup`` lists them.
        applies_changes: Whether this call brings some.
        only_reads: Whether the run is finished and this call, which differs, must write nothing.
        keeps_scores: Whether the best monitored value so far can be compared with later ones.
        must_revalidate_best: Whether it goes on with code that could not be compared.
    """

    state: TrainState
    record: dict[str, Any]
    changes: list[dict[str, Any]]
    applies_changes: bool = False
    only_reads: bool = False
    keeps_scores: bool = True
    must_revalidate_best: bool = False


def resumed(
    plan: Plan,
    experiment: Experiment,
    saved: Checkpoint,
    directory: RunDirectory,
    replay: Callable[[int], Result] | None,
) -> Resumed:
    """Restore a checkpoint in the place of the plan's first state, or refuse.

    ``experiment`` describes this call. ``replay``, if there is one, trains the call anew for at
    most a given number of steps.
    """
    options, data, start, training, stopper, *_ = plan
    stored, fresh = saved.record["experiment"], start.state
    record, path = saved.record["position"], directory.path
    diffs = differences(stored, experiment, data.feeds, record.get("acted", ()))
    diffs += _in_patience(stored, experiment, saved)
    at = Position.of(record)
    awaits_validation = record.get("awaits_validation", False)
    is_within_epoch = bool(at.batches or (awaits_validation and at.epoch))
    blocked = {"never", *["between epochs"] * is_within_epoch}
    if fixed := [each for each in diffs if each.applies in blocked]:
        is_never = any(each.applies == "never" for each in fixed)
        when = "that has come so far" if is_never else "within an epoch"
        raise _refusal(path, fixed, f"Such a change cannot apply to a run {when}.")
    given = {each.name for each in diffs if each.kind == "given"}
    renewed = training.ownership.share({n: a for n, a in named_leaves(fresh).items() if n in given})
    state, reshaped = _restored(saved, fresh, training, stopper)
    diffs += [Difference("state", part, f"the kind of {part}") for part in reshaped]
    if options.allow_changes and any(
        each.kind == "callbacks" and each.name in record.get("acted", ()) for each in diffs
    ):
        record = record | {"stop_message": None}
    steps = math.inf if options.max_steps is None else options.max_steps
    is_over = at.epochs_done >= options.epochs or at.steps >= steps
    is_over |= stopper.stopped or record.get("stop_message") is not None
    is_over &= not awaits_validation
    if at.steps > steps or at.epochs_done + bool(at.batches) > options.epochs:
        how = f"it has gone beyond them, to step {at.steps} in epoch {at.epoch}"
        diffs.append(Difference("length", "epochs", f"epochs or max_steps ({how})"))
    if is_over and not (options.allow_changes or any(each.kind == "data" for each in diffs)):
        diffs += later_differences(stored, data.feeds)
    certain = [each for each in diffs if each.is_certain]
    unsure = [each for each in diffs if not each.is_certain]
    if certain and not options.allow_changes:
        repair = "To continue it with these changes, pass allow_changes=True"
        raise _refusal(path, certain, f"{repair}{' and more epochs' * is_over}.")
    is_unproven = is_over and unsure and not options.allow_changes
    if is_unproven and not (replay and _repeats(saved, directory, state, replay)):
        raise RunDirectoryError(
            f"The run in {path} has ended, and this call cannot be shown to be the same "
            f"experiment in {_listed(unsure)}. If it is, pass allow_changes=True. To just read "
            f"the run, use jt.load, and for another experiment, use another run_dir."
        )
    # Initial values have no effect on a run that has begun, and nothing has on one that is over.
    applied = [] if is_over else [each for each in certain if each.kind != "start"]
    listed = [] if is_over else [*applied, *(each for each in unsure if each.steers)]
    rows = [{"step": int(state.step), "changed": each.text} for each in listed]
    changes = [*saved.record["changes"], *rows]
    if not applied:
        is_other = not is_over and any(each.kind in ("code", "functions") for each in unsure)
        return Resumed(
            state,
            record,
            changes,
            only_reads=is_over and bool(diffs),
            must_revalidate_best=is_other,
        )
    has_new_weights = any((each.name, each.key) == ("train", "weight") for each in applied)
    if has_new_weights and options.mean_weight is None and not data.train.reads_whole:
        repair = "A resumed stream is not read again for its mean row weight, so pass mean_weight=."
        raise _refusal(path, applied, repair)
    state = _with_new_rules(_with_arrays(state, renewed), fresh, saved, training, reshaped)
    return Resumed(state, record, changes, True, False, all(each.keeps_scores for each in applied))


def _in_patience(then: Experiment, now: Experiment, saved: Checkpoint) -> list[Difference]:
    """More patience would have put off the extra epochs, which cannot be taken back."""
    old, new = then.get("settings", {}), now["settings"]
    patience = old.get("stop.patience")
    is_other = old.get("stop.extra_epochs") and new.get("stop.patience", patience) != patience
    if is_other and saved.under("stopping").get("trigger_epoch"):
        return [Difference("settings", "stop.patience", "stop.patience", "never")]
    return []


def _restored(
    saved: Checkpoint, fresh: TrainState, training: Training, stopper: Stopper
) -> tuple[TrainState, list[str]]:
    """Return the saved state, and give ``stopper`` its own.

    An optimizer or a rule for mu that keeps other arrays than the saved one starts afresh. The
    second result has the paths of those.
    """
    ownership, programs = training.ownership, training.programs
    model, placement = programs.stages.model_at(fresh), programs.placement

    def restored(name: str, like: Any, saved: Checkpoint = saved) -> Any:
        tree = saved.restore(name, like)
        return placement.state(tree, like) if placement.mesh else jax.device_put(tree)

    ownership.share(training.constant_arrays(fresh))  # these may serve for their stored copies
    ownership.share(fresh.controllers)
    ownership.free(fresh)
    like, reshaped = fresh.replace(schedule_starts=saved.under("state/schedule_starts")), []
    try:
        state = restored("state", like)
    except RunDirectoryError:
        parts = {f"controllers/{name}": own for name, own in like.controllers.items()}
        for path, part in (parts | {_OPTIMIZER: like.opt_state}).items():
            reshaped += [path] * (saved.names(f"state/{path}") != named_leaves(part).keys())
        rest = saved._replace(entries=_outside(reshaped, saved.entries, "state/"))
        state = _with_arrays(like, restored("state", _outside(reshaped, named_leaves(like)), rest))
    if _OPTIMIZER in reshaped:  # it starts from the earlier one's result
        if saved.names("evaluated"):
            state = state.replace(params=restored("evaluated", state.params))
        opt_state = programs.compiled(_first_opt_state, placement=placement)(state.params)
        state = state.replace(opt_state=opt_state, rate_scale=1)
    ownership.claim((state.params, state.opt_state))
    # Values of another training column cannot be measured again, so such a search starts afresh.
    monitor, then = stopper.monitor, saved.record["experiment"]["setup"]["monitor"]
    if monitor and then and (monitor == then or not monitor.startswith("train/")):
        best_step = saved.record["position"].get("best_step")
        stopper.restore(saved.restore("stopping", stopper.state), best_step)
    if stopper.best_epoch:
        stopper.best = restored("best", model)
    return state, reshaped


def _outside(paths: list[str], named: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    inside = tuple(f"{prefix}{path}/" for path in paths)
    return {name: each for name, each in named.items() if not f"{name}/".startswith(inside)}


def _with_arrays(state: TrainState, arrays: dict[str, Any]) -> TrainState:
    return jax.tree.unflatten(jax.tree.structure(state), (named_leaves(state) | arrays).values())


def _first_opt_state(stages: Stages, params: PyTree, placement: Placement) -> PyTree:
    return placement.state(as_arrays(stages.solver.init(params)))


def _with_new_rules(
    state: TrainState, fresh: TrainState, saved: Checkpoint, training: Training, reshaped: list[str]
) -> TrainState:
    """Use the call's key, and start each rule for mu whose settings have changed afresh."""
    objective, then = training.programs.trainer.objective, saved.record["experiment"]["setup"]["mu"]
    mus, controllers, starts = dict(state.mu), dict(state.controllers), dict(state.schedule_starts)
    for name, rule in objective.controllers.items():
        settings = {key: float(value) for key, value in rule.settings.items()}
        if settings != then[name] or f"controllers/{name}" in reshaped:
            mus[name], controllers[name] = fresh.mu[name], fresh.controllers[name]
            starts |= {name: jnp.copy(state.step)} if rule.constant is None else {}
    return dataclasses.replace(
        state, key=fresh.key, mu=mus, controllers=controllers, schedule_starts=starts
    )


def _repeats(
    saved: Checkpoint, directory: RunDirectory, state: TrainState, replay: Callable[[int], Result]
) -> bool:
    """Whether a short run, trained again by this call, has the saved scores and parameters."""
    rows, position = directory.tables(saved)["history"], saved.record["position"]
    if sum(row["seconds"] for row in rows) + position["seconds"] > _MOST_REPLAY_SECONDS:
        return False
    again = replay(position["steps"] + 1)
    sets = "train", *again.setup["validation_sets"]
    pairs = [
        ([row.get(name, math.nan) for row in rows], values[: len(rows)])
        for name, values in again.history.items()
        if name.partition("/")[0] in sets and any(name in row for row in rows)
    ]
    pairs += zip(jax.tree.leaves(state.params), jax.tree.leaves(again.state.params), strict=True)
    return bool(state.step == again.state.step) and all(
        np.shape(a) == np.shape(b) and np.linalg.norm(a - b) <= 1e-4 * np.linalg.norm(a)
        for a, b in (map(np.nan_to_num, pair) for pair in jax.device_get(pairs))
    )


def _refusal(path: Location, diffs: list[Difference], more: str) -> RunDirectoryError:
    return RunDirectoryError(
        f"The set-up has changed: the run in {path} differs from this call in {_listed(diffs)}. "
        f"Change it back, or use another run_dir for another experiment. {more} To read the run, "
        f"use jt.load."
    )


def _listed(diffs: list[Difference]) -> str:
    return ", ".join(each.text for each in diffs)
