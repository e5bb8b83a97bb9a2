"""Refuse a callback's change to a value that a sampler reads, which compilation has fixed."""

from collections.abc import Sequence

from jaxtrain.core.state import live_model
from jaxtrain.data.draw import contents_of
from jaxtrain.driver.extensions.base import Extension
from jaxtrain.driver.stepping.boundaries import Boundary
from jaxtrain.store.journal import Row


class StaleDraws(Extension):
    """Traces each sampler again after 1, 2, 4, ... epochs, so it costs a long run nothing."""

    name = "stale draws"
    needs_each_epoch = False

    def after_epochs(self, now: Boundary, rows: Sequence[Row]) -> None:
        if any(int(row["epoch"]).bit_count() == 1 for row in rows):
            self.end(now)

    def end(self, now: Boundary) -> None:
        model = live_model(now.programs.stages.loss.model, now.state)
        for draw in now.training.draws.samplers.values():
            if contents_of(draw, model) != draw.contents:
                raise ValueError(
                    f"The function that draws {draw.place} reads a value that has changed during "
                    f"the run, such as a pool of points that a callback refreshes. The compiled "
                    f"steps keep the value that it had at first. Choose the points within the "
                    f"function: jt.Sampler(draw, every=n) calls draw(key, model) with the current "
                    f"model every n steps."
                )
