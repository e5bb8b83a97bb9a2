"""Raise the errors and warnings that cannot be raised from inside the compiled step."""

from collections.abc import Sequence

from jaxtrain.core.errors import warn
from jaxtrain.core.state import live_model, own_step
from jaxtrain.data.draw import draw_digest
from jaxtrain.driver.extensions.base import Extension
from jaxtrain.driver.stepping.boundaries import Boundary
from jaxtrain.store.journal import Row


class RuleWatch(Extension):
    """Checks the assumptions of the rules for mu, and passes on the solver's warning."""

    name = "rules"
    needs_each_epoch = False
    _has_warned = False

    def after_epochs(self, now: Boundary, rows: Sequence[Row]) -> None:
        for name, rule in now.programs.trainer.objective.controllers.items():
            for loss in ("task", name) if rule.positive_losses else ():
                if negative := [row["epoch"] for row in rows if row[f"train/{loss}"] < 0]:
                    raise ValueError(
                        f"{loss!r} was negative in epoch {negative[0]}, but the rule for "
                        f"the mu of {name!r} needs positive losses. Use jt.mu.balance()."
                    )
        solver = now.programs.stages.solver
        if not self._has_warned and (warning := solver.warning(now.state.opt_state)):
            self._has_warned = True
            warn(warning)

    def end(self, now: Boundary) -> None:
        state = now.state
        for name, rule in now.programs.trainer.objective.controllers.items():
            if not (rule.feedback and rule.has_settled and now.step) or state.mu[name]:
                continue
            if not rule.has_settled(state.controllers[name].memory, own_step(state, name)):
                warn(
                    f"The term {name!r} had no effect, because its rule for mu was still waiting "
                    f"when the run ended, as after_plateau does until the task levels off. Train "
                    f"for longer, or lower every= or raise tolerance=."
                )


class StaleDraws(Extension):
    """Refuses a callback's change to a value that a sampler reads, which compilation has fixed.

    It traces each sampler again after 1, 2, 4, ... epochs, so it costs a long run nothing.
    """

    name = "stale draws"
    needs_each_epoch = False

    def after_epochs(self, now: Boundary, rows: Sequence[Row]) -> None:
        if any(int(row["epoch"]).bit_count() == 1 for row in rows):
            self.end(now)

    def end(self, now: Boundary) -> None:
        model = live_model(now.programs.stages.loss.model, now.state)
        for draw in now.training.draws.samplers.values():
            if draw_digest(draw, model) != draw.contents:
                raise ValueError(
                    f"The function that draws {draw.title} reads a value that has changed during "
                    f"the run, such as a pool of points that a callback refreshes. The compiled "
                    f"steps keep the value that it had at first. Choose the points within the "
                    f"function: jt.Sampler(draw, every=n) calls draw(key, model) with the current "
                    f"model every n steps."
                )
