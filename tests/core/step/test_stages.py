"""Each stage that `dataclasses.replace` puts into a step is the one that the step uses."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from jaxtrain.core.step.forward import Forward
from jaxtrain.core.step.guard import skip_bad_step
from jaxtrain.core.step.reduce import Reduction
from jaxtrain.core.step.solver import Solver
from jaxtrain.core.step.stages import Stages
from tests import support as s

DATA = {"x": jnp.zeros(2), "y": jnp.full(2, 10.0)}


class Logarithmic(Reduction):
    def __call__(self, *arguments):
        measured = super().__call__(*arguments)
        return measured._replace(
            totals=measured.totals._replace(loss=jnp.log(measured.totals.loss))
        )


class Shifted(Forward):
    def on(self, *arguments):
        ctx, model_state = super().on(*arguments)
        return ctx.replace(output=ctx.output + 4), model_state


class Signs(Solver):
    def init(self, params):
        return ()

    def step(self, step, grads, value):
        return step.state.params - jnp.sign(grads), step.state.opt_state


def with_loss(stages, **fields):
    return dataclasses.replace(stages, loss=dataclasses.replace(stages.loss, **fields))


def stepped(change, trainer=None):
    """The loss is (w - 10) ** 2, so a plain step at the rate 0.25 takes w from 0 to 5."""
    trainer = trainer or s.towards_ten(optax.sgd(0.25))
    return jax.jit(change(Stages.of(trainer)).train)(trainer.init(s.KEY, DATA), DATA)[:2]


def test_the_reduction():
    state, info = stepped(lambda own: with_loss(own, reduce=Logarithmic(own.loss.scorers)))
    s.assert_close((state.params, info.loss), (0.25 * 2 / 10, np.log(100)))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_forward_pass(accumulate):
    trainer = s.towards_ten(optax.sgd(0.25)).replace(accumulate=accumulate)
    state, info = stepped(
        lambda own: with_loss(own, forward=Shifted(**vars(own.loss.forward))), trainer
    )
    assert (state.params, info.loss) == (3, 36)


def test_the_solver():
    assert stepped(lambda own: dataclasses.replace(own, solver=Signs()))[0].params == 1


@pytest.mark.parametrize(("limit", "params"), [(21, 5), (19, 0)])
def test_the_guard(limit, params):
    def gentle(old, update, grads, measured):
        return skip_bad_step(old, update, grads, measured, allowed=abs(grads) < limit)

    state, info = stepped(lambda own: dataclasses.replace(own, guard=gentle))
    assert (state.params, state.step, info.applied) == (params, 1, params > 0)


def test_the_augmentation():
    def negated(key, batch):
        return batch | {"y": -batch["y"]}

    assert stepped(lambda own: dataclasses.replace(own, augment=negated))[0].params == -5


def test_the_combiner():
    def halved(gradients):
        return gradients["task"] / 2

    assert stepped(lambda own: dataclasses.replace(own, combine=halved))[0].params == 2.5


def test_the_average():
    trainer = s.towards_ten(optax.sgd(0.25)).replace(average=jt.averages.exponential(0.5))
    state, _ = stepped(lambda own: dataclasses.replace(own, average=lambda count: 0.2), trainer)
    assert (state.params, state.average.params) == (5, 1)


def test_a_solver_with_another_schedule_starts_afresh_in_a_new_stage():
    @dataclasses.dataclass(frozen=True)
    class Scheduled(Solver):
        rate: object

        def init(self, params):
            return np.int32(0)

        def step(self, step, grads, value):
            count = step.state.opt_state
            return step.state.params + self.rate(count), count + 1

    def stage(first, state=None):
        solver = Scheduled(lambda count: jax.numpy.where(count == 0, first, 0.0))
        return s.fit(s.towards_ten(solver), s.ONE_ROW, state=state).state

    assert [stage(first, stage(1.0)).params for first in (1.0, 2.0)] == [1, 3]
