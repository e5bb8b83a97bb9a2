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

from jaxtrain.core.pytrees import named_leaves
from jaxtrain.core.state import TrainState
from jaxtrain.data.position import Position
from jaxtrain.driver.evaluation.stopper import Stopper
from jaxtrain.driver.options import Options
from jaxtrain.driver.result import Result
from jaxtrain.driver.resuming.differences import Difference
from jaxtrain.driver.stepping.training import Training
from jaxtrain.store.checkpoint import Checkpoint
from jaxtrain.store.directory import RunDirectory
from jaxtrain.store.errors import RunDirectoryError
from jaxtrain.store.location import Location

_MOST_REPLAY_SECONDS = 60


class Resumed(NamedTuple):
    """Where a run goes on.

    Attributes:
        record: The checkpoint's JSON values for the position, the history and the callbacks.
        changes: All changes that the run has had, as ``result.setup`` lists them.
        applies_changes: Whether this call brings some.
        only_reads: Whether the run is finished and this call, which differs, must write nothing.
    """

    state: TrainState
    record: dict[str, Any]
    changes: list[dict[str, Any]]
    applies_changes: bool = False
    only_reads: bool = False


def resumed(
    saved: Checkpoint,
    directory: RunDirectory,
    found: list[Difference],
    fresh: TrainState,
    training: Training,
    stopper: Stopper,
    options: Options,
    replay: Callable[[], Result] | None,
) -> Resumed:
    """Restore a checkpoint in the place of the first state ``fresh``, or refuse.

    ``found`` is how this call differs from it, and ``replay`` trains the call anew, if that can be.
    """
    record, path = saved.record["position"], directory.path
    at = Position.of(record)
    blocked = {"never", *["between epochs"] * bool(at.batches)}
    if fixed := [each for each in found if each.applies in blocked]:
        when = (
            "that has begun"
            if any(each.applies == "never" for each in fixed)
            else "within an epoch"
        )
        raise _refusal(path, fixed, f"Such a change cannot apply to a run {when}.")
    given = {each.name for each in found if each.kind == "given"}
    renewed = training.ownership.share({n: a for n, a in named_leaves(fresh).items() if n in given})
    state = _restored(saved, fresh, training, stopper)
    if any(each.kind == "callbacks" and each.name in record.get("acted", ()) for each in found):
        record = record | {"stop_message": None}
    steps = math.inf if options.max_steps is None else options.max_steps
    is_over = at.epochs_done >= options.epochs or at.steps >= steps
    is_over |= stopper.stopped or record.get("stop_message") is not None
    if at.steps > steps or at.epochs_done + bool(at.batches) > options.epochs:
        text = (
            f"epochs or max_steps (it has gone beyond them, to step {at.steps} in epoch {at.epoch})"
        )
        found = [*found, Difference("length", "epochs", text)]
    certain, unsure = (
        [each for each in found if each.is_certain],
        [each for each in found if not each.is_certain],
    )
    if certain and not options.allow_changes:
        repair = "To continue it with these changes, pass allow_changes=True"
        raise _refusal(path, certain, f"{repair}{' and more epochs' * is_over}.")
    if is_over and unsure and not options.allow_changes:
        can_replay = replay and all(each.kind != "callbacks" for each in unsure)
        if not (replay and can_replay and _repeats(saved, directory, state, replay)):
            raise RunDirectoryError(
                f"The run in {path} has ended, and this call cannot be shown to be the same "
                f"experiment in {_listed(unsure)}. If it is, pass allow_changes=True. To just read "
                f"the run, use jt.load, and for another experiment, use another run_dir."
            )
    rows = [{"step": int(state.step), "changed": each.text} for each in certain]
    changes = [*saved.record["changes"], *rows]
    if is_over or not certain:
        return Resumed(state, record, changes, only_reads=is_over and bool(found))
    state = jax.tree.unflatten(jax.tree.structure(state), (named_leaves(state) | renewed).values())
    return Resumed(
        _with_new_rules(state, fresh, saved, training), record, changes, applies_changes=True
    )


def _restored(
    saved: Checkpoint, fresh: TrainState, training: Training, stopper: Stopper
) -> TrainState:
    """Return the saved state, and give ``stopper`` its own."""
    ownership, placement = training.ownership, training.programs.placement
    model = training.programs.stages.model_at(fresh)

    def restored(name: str, like: Any) -> Any:
        tree = saved.restore(name, like)
        return placement.state(tree) if placement.mesh else jax.device_put(tree)

    ownership.share(training.constant_arrays(fresh))  # these may serve for their stored copies
    ownership.free(fresh)
    state = restored("state", fresh.replace(schedule_starts=saved.under("state/schedule_starts")))
    ownership.claim((state.params, state.opt_state))
    stopper.restore(
        saved.restore("stopping", stopper.state), saved.record["position"].get("best_step")
    )
    if stopper.best_epoch:
        stopper.best = restored("best", model)
    return state


def _with_new_rules(
    state: TrainState, fresh: TrainState, saved: Checkpoint, training: Training
) -> TrainState:
    """Use the call's key, and start each rule for mu whose settings have changed afresh."""
    objective, then = training.programs.trainer.objective, saved.record["experiment"]["setup"]["mu"]
    mus, controllers, starts = dict(state.mu), dict(state.controllers), dict(state.schedule_starts)
    for name, rule in objective.controllers.items():
        if {key: float(value) for key, value in rule.settings.items()} != then[name]:
            mus[name], controllers[name] = fresh.mu[name], fresh.controllers[name]
            starts |= {name: jnp.copy(state.step)} if rule.constant is None else {}
    return dataclasses.replace(
        state, key=fresh.key, mu=mus, controllers=controllers, schedule_starts=starts
    )


def _repeats(
    saved: Checkpoint, directory: RunDirectory, state: TrainState, replay: Callable[[], Result]
) -> bool:
    """Whether a short run, trained again by this call, has the saved losses and parameters."""
    rows = directory.tables(saved)["history"]
    if (
        sum(row["seconds"] for row in rows) + saved.record["position"]["seconds"]
        > _MOST_REPLAY_SECONDS
    ):
        return False
    again = replay()
    losses = [row["train/loss"] for row in rows]
    pairs = [(losses, again.history["train/loss"][: len(losses)]), (state.step, again.state.step)]
    pairs += zip(jax.tree.leaves(state.params), jax.tree.leaves(again.state.params), strict=True)
    return all(
        np.shape(a) == np.shape(b) and np.linalg.norm(np.subtract(a, b)) <= 1e-4 * np.linalg.norm(a)
        for a, b in jax.device_get(pairs)
    )


def _refusal(path: Location, found: list[Difference], more: str) -> RunDirectoryError:
    return RunDirectoryError(
        f"The set-up has changed: the run in {path} differs from this call in {_listed(found)}. "
        f"Change it back, or use another run_dir for another experiment. {more} To read the run, "
        f"use jt.load."
    )


def _listed(found: list[Difference]) -> str:
    return ", ".join(each.text for each in found)
