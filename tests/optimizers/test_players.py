"""`jt.alternate`, against loops in NumPy."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

import jaxtrain as jt
from jaxtrain.core.model import Rules
from tests import support as s

DATA = {"x": np.zeros(4)}
GAME = jt.from_function(lambda p, x: p["g"] * p["d"] + x, {"g": 1.0, "d": 1.0})
OBJECTIVE = jt.Objective(lambda ctx: ctx.output).add("critic", lambda ctx: -ctx.output)


def only(name):
    return lambda path, array: path == name


def players(every=1):
    return jt.Player(optax.sgd(0.1), ["critic"], only("d")), jt.Player(
        optax.sgd(0.1), ["task"], only("g"), every=every
    )


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("how", ["fit", "accumulate", "vmap"])
def test_each_player_sees_what_the_one_before_left(every, how):
    g, d, tasks = 1.0, 1.0, []
    for step in range(8):
        d += 0.1 * g
        if (step + 1) % every == 0:
            tasks.append(g * d)
            g -= 0.1 * d
    trainer = jt.Trainer(
        GAME, OBJECTIVE, jt.alternate(*players(every)), accumulate=1 + (how == "accumulate")
    )
    data, options = {"x": np.zeros(32)}, {"batch_size": 4, "epochs": 1}
    if how == "vmap":
        result = (
            jt.sweep(
                lambda key: trainer,
                data,
                key=s.KEY,
                seeds=2,
                mode="vmap",
                progress=False,
                **options,
            )
            .members[0]
            .result
        )
    else:
        result = s.fit(trainer, data, **options)
    s.assert_close(result.model.params, {"d": d, "g": g})
    assert result.history["train/task"] == [pytest.approx(np.mean(tasks))]
    assert result.history["learning_rate/1"] == [pytest.approx(0.1)]


def test_a_players_optimizer_counts_only_its_own_turns_and_resumes(tmp_path):
    lazy = jt.Player(
        optax.sgd(lambda count: 0.1 / (1.0 + count.astype(float))), ["l2"], only("g"), every=2
    )
    objective = OBJECTIVE.add("l2", jt.penalties.l2())
    idle = [jt.Player(optax.sgd(0.0), p.terms, p.select) for p in players()]
    trainer = jt.Trainer(GAME, objective, jt.alternate(*idle, lazy))
    s.fit(trainer, DATA, epochs=3, run_dir=tmp_path)
    assert s.fit(trainer, DATA, epochs=4, run_dir=tmp_path).model.params["g"] == pytest.approx(
        0.8 * 0.9
    )
    assert jt.check(trainer, DATA).ok


def test_players_whose_schedules_have_ended_start_again_if_they_are_built_anew():
    def build():
        once = optax.sgd(optax.linear_schedule(0.1, 0, 1))
        return s.towards_ten(jt.alternate(jt.Player(once, "task", lambda path, array: True)))

    first = s.fit(build(), s.ONE_ROW)
    assert s.fit(build(), s.ONE_ROW, state=first.state).model.params == pytest.approx(3.6)


def test_two_solvers_on_two_blocks():
    data = s.amounts()
    solvers = (
        jt.Player(jt.optimizers.levenberg_marquardt(1e-6), "task", only("w")),
        jt.Player(optax.sgd(0.5), "task", only("b")),
    )
    params = s.fit(s.regressor(jt.alternate(*solvers)), data, epochs=9).model.params
    best = np.linalg.lstsq(np.c_[data["x"], np.ones(50)], data["y"])[0]
    s.assert_close(np.append(params["w"], params["b"]), best, atol=1e-4)


@pytest.mark.parametrize(
    ("cast", "message"),
    [
        (players()[:1], r"No player trains \['g'\]"),
        (
            [jt.Player(optax.sgd(1), ["task"], lambda path, array: True)],
            "No player lowers the term 'critic'",
        ),
        ([*players(), jt.Player(optax.sgd(1), ["critik"], only("d"))], "Did you mean 'critic'"),
        (
            [*players(), jt.Player(optax.sgd(1), ["task"], only("e"))],
            "Player 2 selects no parameter",
        ),
    ],
)
def test_a_game_that_is_not_complete_is_refused(cast, message):
    with pytest.raises(ValueError, match=message):
        jt.Trainer(GAME, OBJECTIVE, jt.alternate(*cast))


def test_a_step_with_a_player_that_sits_out_can_be_differentiated():
    trainer = jt.Trainer(GAME, OBJECTIVE, jt.alternate(*players(every=2)))
    state = trainer.init(s.KEY, DATA)

    def critic_after(params):
        return trainer.train_step(state.replace(params=params), DATA)[0].params["d"]

    s.assert_close(jax.jit(jax.grad(critic_after))(state.params), {"d": 1.0, "g": 0.1})


def test_a_models_own_losses_count_once_if_two_players_train_the_same_parameter():
    def apply(params, x):
        return 0 * x, {"losses": params["g"] ** 2 + params["d"] ** 2}

    model = jt.from_function(apply, GAME.params, features=True).replace(rules=Rules(loss="losses"))
    lazy = jt.Player(optax.sgd(0.1), ["critic"], only("d"), every=2)
    result = s.fit(jt.Trainer(model, OBJECTIVE, jt.alternate(lazy, *players(every=2))), DATA)
    s.assert_close(result.model.params, {"d": 0.8**2, "g": 0.8})


def test_a_term_that_no_player_lowers_is_logged_and_a_lazy_game_counts_every_step():
    objective = OBJECTIVE.add("watched", lambda ctx: 3 * ctx.output, mu=0.0)
    lazy = [dataclasses.replace(player, every=2) for player in players()]
    result = s.fit(jt.Trainer(GAME, objective, jt.alternate(*lazy)), DATA, epochs=3)
    d = 1 + 0.1
    g = 1 - 0.1 * d
    s.assert_close(result.history["train/watched"], [3, 3, 3 * g * d])
    s.assert_close(result.model.params, {"d": d, "g": g})
