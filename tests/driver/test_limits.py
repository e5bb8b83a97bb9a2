"""Whether a target is met."""

import contextlib

import optax
import pytest

import jaxtrain as jt
from tests import support as s


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("waits", [False, True])
def test_a_limit_of_0_is_met_within_a_share_of_the_untrained_term(scale, waits):
    """The term is a multiple of the task, and all but vanishes with it."""
    rule = jt.mu.target(0.0)
    rule = jt.mu.after_plateau(rule, every=1000) if waits else rule
    trainer = s.towards_ten(optax.chain(optax.scale_by_sign(), optax.scale(-0.99)))
    objective = trainer.objective.add("miss", lambda ctx: scale * ctx.task(), rule)
    trainer = trainer.replace(objective=objective)
    for epochs, met in [(9, False), (10, True)]:  # 0.043 and 0.012 of the untrained term
        with pytest.warns(jt.TrainingWarning) if waits else contextlib.nullcontext():
            report = s.fit(trainer, s.ONE_ROW, epochs=epochs).targets["miss"]
        s.assert_close(report.value / scale, (10 - 0.99 * (epochs - 1)) ** 2, rtol=1e-4)
        assert report.met == met
