"""Time `jt.fit` beside hand-written loops on the model families. Run it on an idle machine.

    uv run scripts/benchmarks/families.py

Each family's step is also written by hand, from the example's own networks and formulas. It runs
once in a scan over the epoch and once as a jitted step, and `fit` is compared with the faster of
the two. The three have a process each, and take turns of one epoch. The rows are random numbers.

To add a family, write a function that returns a `Fit` and one that returns a `Loop`, and list them
in `FAMILIES`.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import flow_matching as flow
import force_field
import gan
import gpt2
import jax
import jax.numpy as jnp
import mean_teacher as teaching
import molecules
import numpy as np
import optax
import preferences as dpo
from benchmark import Race
from contenders import Turns

import jaxtrain as jt

KEY, SCHEDULE_STEPS, KL_MU = jax.random.key(0), 10_000, 0.5
TIME_GOAL, MEMORY_GOAL = 1.05, 1.2


class Fit(NamedTuple):
    trainer: jt.Trainer
    train: Any
    options: dict[str, Any]


class Loop(NamedTuple):
    """``step(state, fixed, rows, key)`` returns the next state and its logs, the loss first.

    ``fixed`` holds the data and any frozen arrays, and ``rows`` the indices of the batch.
    """

    step: Callable[..., tuple[Any, jax.Array]]
    state: Any
    fixed: Any
    steps: int
    batch: int


def uniform(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)


def descend(optimizer: Any, loss: Callable[..., Any], params: Any, opt_state: Any) -> Any:
    """One update. ``loss(params)`` returns a vector of logs, of which the first is lowered."""
    grads, logs = jax.grad(lambda p: ((logs := loss(p))[0], logs), has_aux=True)(params)
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return (optax.apply_updates(params, updates), opt_state), logs


def flow_fit() -> Fit:
    model = jt.from_function(flow.image_velocity, flow.image_network(KEY))
    trainer = flow.build(model, 2e-3, SCHEDULE_STEPS, flow.early_times)
    return Fit(trainer, {"clean": uniform(20 * flow.BATCH, 784)}, {"batch_size": flow.BATCH})


def flow_loop() -> Loop:
    adam = optax.adam(optax.cosine_decay_schedule(2e-3, SCHEDULE_STEPS))

    def step(state: Any, images: jax.Array, rows: jax.Array, key: jax.Array) -> Any:
        batch = flow.on_the_way(key, {"clean": images[rows]}, flow.early_times)

        def loss(params: Any) -> jax.Array:
            return ((flow.image_velocity(params, batch["x"]) - batch["y"]) ** 2).mean()[None]

        return descend(adam, loss, *state)

    params = flow.image_network(KEY)
    return Loop(step, (params, adam.init(params)), uniform(20 * flow.BATCH, 784), 20, flow.BATCH)


def gan_fit() -> Fit:
    return Fit(gan.build(KEY), jt.Sampler(gan.draw, steps=25 * gan.LAZY), {})


def gan_loop() -> Loop:
    def sixteen_steps(state: Any, fixed: None, rows: jax.Array, key: jax.Array) -> Any:
        keys = jax.random.split(key, gan.LAZY)
        state, logs = jax.lax.scan(
            lambda state, own: gan.step_by_hand(state, gan.draw(own), False), state, keys[:-1]
        )
        state, last = gan.step_by_hand(state, gan.draw(keys[-1]), True)
        return state, (logs.sum(0) + last) / gan.LAZY

    return Loop(sixteen_steps, gan.first_state(gan.networks(KEY)), None, 25, 1)


def teaching_data() -> tuple[np.ndarray, dict[str, np.ndarray]]:
    labelled = {"x": uniform(600, 28, 28), "y": np.arange(600, dtype=np.int32) % 10}
    return uniform(40 * teaching.BATCH, 28, 28), labelled


def teaching_fit() -> Fit:
    (x, labelled), model = teaching_data(), jt.from_function(teaching.apply, teaching.networks(KEY))
    source = jt.Source(labelled, teaching.LABELLED_BATCH, prepare=teaching.one_view)
    options = {"batch_size": teaching.BATCH, "sources": {"labelled": source}}
    return Fit(teaching.build(model, SCHEDULE_STEPS), {"x": x}, options)


def teaching_loop() -> Loop:
    adam, apply = teaching.adam(SCHEDULE_STEPS), teaching.apply

    def step(state: Any, data: Any, rows: jax.Array, key: jax.Array) -> Any:
        (student, probe, slow), (x, labelled), keys = state, data, jax.random.split(key, 3)
        views = teaching.two_views(keys[0], {"x": x[rows]})
        targets = apply(slow | probe[0], views["other"])["code"]
        chosen = jax.random.randint(keys[1], (teaching.LABELLED_BATCH,), 0, 600)
        seen, labels = teaching.view(keys[2], labelled["x"][chosen]), labelled["y"][chosen]

        def contrast(own: Any) -> jax.Array:
            codes = apply(own | probe[0], views["x"])["code"]
            return teaching.contrast(codes, targets).mean()[None]

        def classify(own: Any) -> jax.Array:
            logits = apply(student[0] | own, seen)["logits"]
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
            return (loss + teaching.DECAY * optax.tree.norm(own, squared=True))[None]

        student, first = descend(adam, contrast, *student)
        probe, second = descend(adam, classify, *probe)
        slow = optax.incremental_update(student[0], slow, 0.01)
        return (student, probe, slow), jnp.hstack([first + second, first])

    student = teaching.networks(KEY)
    probe, slow = {"probe": student.pop("probe")}, jax.tree.map(jnp.copy, student)
    state = (student, adam.init(student)), (probe, adam.init(probe)), slow
    return Loop(step, state, teaching_data(), 40, teaching.BATCH)


def dpo_pairs() -> np.ndarray:
    return (50_000 * uniform(2 * dpo.BATCH, 2, dpo.PROMPT + dpo.REPLY)).astype(np.int32)


def dpo_fit() -> Fit:
    model = dpo.language_model(gpt2.folder_of(gpt2.DEFAULT), KEY)
    trainer = dpo.build(model, KL_MU, optax.adam(1e-3))
    return Fit(trainer, {"x": dpo_pairs()}, {"batch_size": dpo.BATCH})


def dpo_loop() -> Loop:
    (base, config), adam = gpt2.load(gpt2.folder_of(gpt2.DEFAULT)), optax.adam(1e-3)

    def step(state: Any, fixed: Any, rows: jax.Array, key: jax.Array) -> Any:
        base, pairs = fixed[0], fixed[1][rows]

        def predict(lora: Any) -> jax.Array:
            return dpo.log_probabilities({"base": base, "lora": lora}, pairs, config["n_head"])

        def loss(lora: Any) -> jax.Array:
            ours = predict(lora)
            margin, kl = dpo.margin(ours, reference, pairs), dpo.divergence(ours, reference)
            task = -jax.nn.log_sigmoid(dpo.BETA * margin)
            return jnp.stack([task + KL_MU * kl, kl, margin > 0]).mean(1)

        reference = predict(optax.tree.zeros_like(state[0]))
        return descend(adam, loss, *state)

    lora = gpt2.adapters(KEY, config)
    return Loop(step, (lora, adam.init(lora)), (base, dpo_pairs()), 2, dpo.BATCH)


def graphs() -> list[Any]:
    """Forty graphs of ten molecules, whose atoms lie at random."""
    rng = np.random.default_rng(0)

    def molecule(atoms: int) -> molecules.Molecule:
        positions, forces = rng.normal(size=(2, atoms, 3))
        return molecules.Molecule("", np.arange(atoms) % 3, positions, forces, rng.normal())

    every = [molecule(atoms) for atoms in [9, 9, 9, 6] * 100]
    return list(molecules.Graphs(every, 10, np.zeros(3)))


def force_fit() -> Fit:
    return Fit(force_field.build(KEY, SCHEDULE_STEPS, 5e-3, mu=1.0), graphs(), {})


def force_loop() -> Loop:
    muon = force_field.optimizer(SCHEDULE_STEPS, 5e-3)

    def step(state: Any, every: Any, rows: jax.Array, key: jax.Array) -> Any:
        graph, targets = jax.tree.map(lambda array: array[rows[0]], (every["x"], every["y"]))

        def loss(params: Any) -> jax.Array:
            energies, backward = jax.vjp(
                lambda at: force_field.energies(params, graph | {"positions": at}),
                graph["positions"],
            )
            predicted = {"energy": energies, "forces": backward(-jnp.ones_like(energies))[0]}
            logs = []
            for name, target in targets.items():
                known = ~jnp.isnan(target)
                error = jnp.where(known, predicted[name] - target, 0)
                logs += [(error**2).sum() / known.sum(), jnp.abs(error).sum() / known.sum()]
            return jnp.stack([logs[0] + logs[2], *logs])

        return descend(muon, loss, *state)

    params = force_field.init(KEY)
    every = jax.tree.map(lambda *arrays: np.concatenate(arrays), *graphs())  # each is one row
    return Loop(step, (params, muon.init(params)), every, 40, 1)


# The two set-ups of each family, and the number of turns.
FAMILIES: dict[str, tuple[Callable[[], Fit], Callable[[], Loop], int]] = {
    "flow_matching": (flow_fit, flow_loop, 15),
    "gan": (gan_fit, gan_loop, 25),
    "mean_teacher": (teaching_fit, teaching_loop, 15),
    "preferences": (dpo_fit, dpo_loop, 11),
    "force_field": (force_fit, force_loop, 15),
}


def by_hand(loop: Loop, scans: bool) -> Iterator[float]:
    """Yield each epoch's loss. The data stays on the device, and the state is donated."""
    take, state, fixed, steps, batch = loop
    del loop
    fixed = jax.device_put(fixed)

    def step(carry: Any, fixed: Any, rows: jax.Array) -> Any:
        state, logs = take(carry[0], fixed, rows, jax.random.fold_in(KEY, carry[1]))
        return (state, carry[1] + 1), logs

    def epoch(carry: Any, fixed: Any, order: jax.Array) -> Any:
        return jax.lax.scan(lambda carry, rows: step(carry, fixed, rows), carry, order)

    run, carry = jax.jit(epoch if scans else step, donate_argnums=0), (state, jnp.int32(0))
    while True:
        order, logs = np.random.permutation(steps * batch).reshape(steps, batch), []
        for rows in [order] if scans else order:
            carry, more = run(carry, fixed, rows)
            logs.append(more)
        yield float(np.vstack(jax.device_get(logs))[:, 0].mean())


def contend(name: str, family: str) -> None:
    turns, (fit, loop, _) = Turns(), FAMILIES[family]
    if name == "fit":
        trainer, train, options = fit()
        if isinstance(train, dict):  # as by hand, no second copy stays on the host
            train = jax.device_put(train)
        pause = jt.Callback(on_epoch_end=lambda event: turns.end(event.logs["train/loss"]))
        jt.fit(trainer, train, key=KEY, epochs=10**6, callbacks=[pause], **options)
    else:
        for loss in by_hand(loop(), scans=name == "hand_scan"):
            turns.end(loss)


def compare(family: str, details: bool) -> None:
    peers = ["hand_scan", "hand_loop"]
    race = Race(family, [peers[0], "fit", peers[1]], FAMILIES[family][2], 1, Path(__file__))
    peer = max(peers, key=lambda name: race.time_ratio("fit", name))
    time, memory = race.time_ratio("fit", peer), race.peak("fit") / race.peak(peer)
    outcome = "met" if time <= TIME_GOAL and memory <= MEMORY_GOAL else "MISSED"
    print(
        f"{family:15}{time:6.3f} times {statistics.median(race.seconds(peer)):.2f} s"
        f"{memory:8.3f} times {race.peak(peer):4.0f} MB   of {peer}   {outcome}",
        flush=True,
    )
    if details:
        race.show()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", nargs="*", help=argparse.SUPPRESS)  # as Race starts one
    parser.add_argument("--families", nargs="+", choices=list(FAMILIES), default=list(FAMILIES))
    parser.add_argument("--details", action="store_true", help="show each contender's figures")
    arguments = parser.parse_args()
    if arguments.contender:
        contend(*arguments.contender)
        return
    print(f"The goals are {TIME_GOAL} times the time and {MEMORY_GOAL} times the peak memory.")
    for family in arguments.families:
        compare(family, arguments.details)


if __name__ == "__main__":
    main()
