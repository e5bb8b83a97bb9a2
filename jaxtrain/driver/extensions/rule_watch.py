"""Speak for the solver and the rules for mu, which cannot from inside the compiled step."""

from collections.abc import Sequence

from jaxtrain.core.errors import warn
from jaxtrain.core.state import own_step
from jaxtrain.driver.extensions.base import Extension
from jaxtrain.driver.stepping.boundaries import Boundary
from jaxtrain.store.journal import Row


class RuleWatch(Extension):
    name = "rules"
    needs_each_epoch = False
    _has_remarked = False

    def after_epochs(self, now: Boundary, rows: Sequence[Row]) -> None:
        for name, rule in now.programs.trainer.objective.controllers.items():
            for loss in ("task", name) if rule.positive_losses else ():
                if negative := [row["epoch"] for row in rows if row[f"train/{loss}"] < 0]:
                    raise ValueError(
                        f"{loss!r} was negative in epoch {negative[0]}, but the rule for "
                        f"the mu of {name!r} needs positive losses. Use jt.mu.balance()."
                    )
        if not self._has_remarked and (
            remark := now.programs.stages.solver.remark(now.state.opt_state)
        ):
            self._has_remarked = True
            warn(remark)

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
