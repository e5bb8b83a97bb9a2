"""Meshes as JAX's and Flax's guides use them, against the same model on one device."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxtrain as jt
from jaxtrain.setup.programs import Programs
from tests import support as s

FOUR = jax.devices("cpu")[:4]
EXPLICIT = jax.make_mesh((2, 2), ("data", "model"), devices=FOUR)
AUTO = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2, devices=FOUR)
TOKENS = {"x": np.arange(33).reshape(11, 3) ** 2 % 8, "y": np.arange(11) % 4}  # 8 rows, and 3
CROSS_ENTROPY = jt.Objective(jt.losses.cross_entropy())


def put(array, mesh, *spec):
    array = np.asarray(array, np.float32)
    return jax.device_put(array, mesh and jax.NamedSharding(mesh, P(*spec)))


def embedder(mesh, width=4, seed=0, names=("table", "head")):
    """It centres its batch, so repeated or padded rows would show."""

    def apply(params, state, x, key, train):
        def laid_out(*spec):
            return {"out_sharding": P("data", *spec)} if mesh is EXPLICIT else {}

        hidden = jnp.tanh(params[names[0]].at[x].get(**laid_out(None, "model")))
        if mesh is AUTO:
            hidden = jax.lax.with_sharding_constraint(hidden, P("data", None, "model"))
        hidden = jnp.tanh(hidden + 1).mean(1)
        total = hidden.sum(0) / 8 if train else state["total"]
        return jnp.dot(hidden - total[None], params[names[1]], **laid_out()), {"total": total}, {}

    rng = np.random.default_rng(seed)
    table = put(rng.normal(size=(8, width)), mesh, None, "model")
    head = put(rng.normal(size=(width, 4)), mesh, "model")
    state = {"total": put(np.zeros(width), mesh, "model")}
    return jt.Model(apply, dict(zip(names, (table, head), strict=True)), state)


def distiller(mesh):
    """The teacher's arrays are named unlike the student's."""

    def agree(ctx):
        fixed, slow = (ctx.output - ctx.features[name] for name in ("fixed", "slow"))
        return (fixed**2 + slow**2).mean(1)

    objective = (
        CROSS_ENTROPY.let("fixed", jt.teacher(embedder(mesh, 6, 1, ("words", "out"))))
        .let("slow", jt.teacher(jt.averages.exponential(0.5)))
        .add("agree", agree, 0.3)
    )
    optimizer = jt.alternate(
        jt.Player(optax.sgd(0.1, 0.5), ["task", "agree"], lambda path, array: path == "table"),
        jt.Player(optax.sgd(0.1, 0.5), ["task"], lambda path, array: path == "head", every=2),
    )

    def prepare(key, batch):
        return {**batch, "x": s.dropped(key, batch["x"], 0.8)}

    return jt.Trainer(embedder(mesh), objective, optimizer, prepare=prepare)


def shard_shapes(tree):
    return [leaf.sharding.shard_shape(leaf.shape) for leaf in jax.tree.leaves(tree) if leaf.ndim]


def test_an_explicit_model_and_its_teachers_train_resume_and_predict(tmp_path):
    wanted, seen = s.fit(distiller(None), TOKENS, batch_size=8), []

    def watch(event):
        seen.append(event.state.params["head"] - trainer.model.params["head"])
        return event.state

    with jax.set_mesh(EXPLICIT):
        trainer = distiller(EXPLICIT)
        options = {"batch_size": 8, "callbacks": [jt.Callback(on_epoch_end=watch)]}
        whole = s.fit(trainer, TOKENS, **options)
        s.fit(trainer, TOKENS, run_dir=tmp_path, max_steps=3, **options)
        s.assert_same_run(s.fit(trainer, TOKENS, run_dir=tmp_path, **options), whole)
        s.assert_close(whole.model(TOKENS["x"][:4]), wanted.model(TOKENS["x"][:4]), atol=1e-5)
    s.assert_close(whole.state, wanted.state, atol=1e-5)
    s.assert_close(seen[1], wanted.model.params["head"] - embedder(None).params["head"], atol=1e-5)

    state, loaded = whole.state, jt.load(tmp_path, trainer).model
    assert shard_shapes(state.terms["let/fixed"]) == [(3, 4), (8, 3), (3,)]
    for tree in (whole.model, loaded, state.terms["let/slow"]):
        assert shard_shapes(tree) == [(2, 4), (8, 2), (2,)]
    assert shard_shapes(state.opt_state) == [(8, 2), (2, 4)]
    assert loaded.params["head"].sharding.mesh == state.params["head"].sharding.mesh == EXPLICIT
    s.assert_close(jt.predict(loaded, TOKENS["x"], 8), wanted.model(TOKENS["x"]), atol=1e-5)


@pytest.mark.parametrize(
    ("mesh", "data"), [(AUTO, TOKENS), (EXPLICIT, jt.whole(TOKENS))], ids=["auto", "whole"]
)
def test_rows_that_the_models_own_layout_cannot_divide(mesh, data):
    one, many = (
        s.fit(jt.Trainer(embedder(each), CROSS_ENTROPY, optax.sgd(0.5)), data).model
        for each in (None, mesh)
    )
    s.assert_close(many, one, atol=1e-5)


def test_a_loop_of_your_own_and_check_take_an_explicit_model():
    rows = {key: array[:8] for key, array in TOKENS.items()}
    one, many = (
        jt.Trainer(embedder(m), CROSS_ENTROPY, optax.sgd(0.5, 0.5)) for m in (None, EXPLICIT)
    )
    wanted = s.step_once(one, rows)[0]
    with jax.set_mesh(EXPLICIT):
        state = many.init(s.KEY, rows)
        assert shard_shapes(state.opt_state) == [(2, 4), (8, 2)]
        s.assert_close(s.step_once(many, rows, state)[0], wanted, atol=1e-5)
        assert jt.check(many, TOKENS).memory["parameters"] == 4 * (2 * 4 + 8 * 2)


def rows_on_a_device(devices=None, rows=32):
    seen = set()

    def model(params, x):
        jax.debug.inspect_array_sharding(x, callback=lambda own: seen.add(own.shard_shape(x.shape)))
        return s.affine(params, x)

    trainer = s.classifier(jt.from_function(model, s.linear().params))
    s.fit(trainer, s.classes(2 * rows), batch_size=rows, epochs=1, devices=devices)
    return {shape[0] for shape in seen}


def test_rows_are_divided_over_every_batch_axis_or_over_those_that_are_named():
    named, other = (
        jax.make_mesh((2, 2), n, devices=FOUR) for n in (("replica", "data"), ("a", "b"))
    )
    assert rows_on_a_device(named) == {8}
    assert rows_on_a_device(named, rows=6) == {3}
    assert rows_on_a_device(jax.NamedSharding(other, P(("b", "a")))) == {8}
    with jax.set_mesh(jax.make_mesh((4,), ("data",), devices=FOUR)):
        assert rows_on_a_device() == {8}
    with pytest.raises(ValueError, match="divides only the rows"):
        rows_on_a_device(jax.NamedSharding(other, P("a", "b")))


@pytest.mark.usefixtures("standard_dtypes", "standard_ranks")
def test_nnx_variables_and_moments_have_the_layouts_that_flax_gives_them():
    class Net(nnx.Module):
        def __init__(self):
            layouts = {"out_sharding": (None, "model"), "optimizer_sharding": ("data", "model")}
            self.kernel = nnx.Param(jnp.ones((4, 4)), **layouts)
            self.shift = nnx.Variable(jnp.arange(4.0), out_sharding=("model",))

        def __call__(self, x):
            return x @ self.kernel[...] + self.shift[...]

    with jax.set_mesh(AUTO):
        net = Net()
        moments = nnx.state(nnx.Optimizer(net, optax.adam(0.1), wrt=nnx.Param))
    state = s.fit(jt.Trainer(jt.from_nnx(net), CROSS_ENTROPY, optax.adam(0.1)), s.classes(8)).state
    assert shard_shapes(state.opt_state) == shard_shapes(moments) == [(2, 2), (2, 2)]
    assert shard_shapes((state.params, state.model_state)) == [(4, 2), (2,)]


def test_a_teacher_keeps_its_own_layout_and_shares_a_base_that_is_sharded_for_it():
    base = jt.from_function(
        lambda p, x: (x @ p["base"])[:, :3] * p["scale"], {"base": np.ones((4, 4096)), "scale": 1.0}
    ).freeze(lambda path, array: path == "base")

    def trained(student, teacher, **options):
        objective = CROSS_ENTROPY.let("t", jt.teacher(teacher))
        objective = objective.add("near", lambda ctx: (ctx.output * ctx.features["t"]).sum(1))
        state = s.fit(jt.Trainer(student, objective, optax.sgd(0.1)), s.classes(8), **options).state
        return state.frozen["base"], state.terms["let/t"].frozen.frozen["base"]

    students, teachers = trained(base, base, devices=FOUR, shard_params=True)
    assert students is teachers
    assert shard_shapes(teachers) == [(4, 1024)]
    split = base.replace(frozen=base.frozen | {"base": put(base.frozen["base"], AUTO, "model")})
    assert shard_shapes(trained(base, split)) == [(4, 4096), (2, 4096)]


def test_between_steps_no_sharded_array_is_gathered(monkeypatch, tmp_path):
    rng, texts = np.random.default_rng(0), {}
    specs = {
        "a": ((4, 16), None, "model"),
        "b": ((16, 16), "model", "data"),
        "c": ((16, 3), "model"),
    }
    params = {k: put(rng.normal(size=size) / 4, AUTO, *spec) for k, (size, *spec) in specs.items()}
    model = jt.from_function(lambda p, x: jnp.tanh(jnp.tanh(x @ p["a"]) @ p["b"]) @ p["c"], params)

    def recording(programs, name, make, donate=False, program=Programs._program):
        jitted = program(programs, name, make, donate)

        class Recorded:
            trace, eval_shape = jitted.trace, jitted.eval_shape

            def __call__(self, *arguments):
                if not any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(arguments)):
                    texts[name[0].__name__] = jitted.lower(*arguments).compile().as_text()
                return jitted(*arguments)

        return Recorded()

    monkeypatch.setattr(Programs, "_program", recording)
    s.fit(s.classifier(model), s.classes(16), epochs=1, gradients=True)
    gathers = {name: len(re.findall(r" all-gather(-start)?\(", t)) for name, t in texts.items()}
    assert gathers["_first_state"] == 0
    assert gathers["_measure"] <= gathers["looped"]  # those of the model's own two passes


@pytest.mark.parametrize("kind", ["explicit", "auto", "named"])
def test_an_export_of_a_sharded_model_serves_on_one_device(kind, tmp_path):
    def pinned(*arguments):
        output, state, features = embedder(None).apply(*arguments)
        pin = jax.jit(lambda a: jax.lax.with_sharding_constraint(a, jax.NamedSharding(AUTO, P())))
        return pin(output), state, features

    mesh = EXPLICIT if kind == "explicit" else AUTO
    model = embedder(mesh).replace(**{"apply": pinned} if kind == "named" else {})
    with jax.set_mesh(mesh):
        path = jt.export(model, TOKENS["x"], tmp_path / "model", platforms=["cpu"])
    served, x = jax.export.deserialize(bytearray(path.read_bytes())), TOKENS["x"].astype(np.int32)
    assert served.nr_devices == 1
    s.assert_close(served.call(x), embedder(None)(x), atol=1e-5)


@pytest.mark.parametrize("names_mesh", [False, True])
def test_shard_map_trains_on_batches_that_divide_and_refuses_others(names_mesh, tmp_path):
    mesh = jax.make_mesh((4,), ("data",), devices=FOUR)
    options = {"in_specs": (P(), P("data")), "out_specs": P("data")}
    options |= {"mesh": mesh} if names_mesh else {}
    params = jax.tree.map(lambda array: put(array, mesh), s.linear().params)
    trainer = s.classifier(jt.from_function(jax.shard_map(s.affine, **options), params))
    wanted = s.fit(s.classifier(), s.classes(12), batch_size=8).model
    s.assert_close(s.fit(trainer, s.classes(12), batch_size=8).model, wanted, atol=1e-5)
    with pytest.raises(ValueError, match="rows that divides evenly"):
        s.fit(trainer, s.classes(12), batch_size=6)
    if names_mesh:
        with pytest.raises(ValueError, match="tied to its mesh"):
            jt.export(trainer.model, s.classes()["x"], tmp_path / "model")


def test_a_term_that_closes_over_an_array_on_an_explicit_mesh_is_told_the_repair():
    with jax.set_mesh(EXPLICIT):
        costs = jnp.ones(3)
        objective = CROSS_ENTROPY.add("cost", lambda ctx: ctx.output @ costs)
        with pytest.raises(ValueError, match="close over NumPy arrays"):
            s.fit(s.classifier().replace(objective=objective), s.classes(8))


def test_a_sweep_says_that_its_runs_have_no_mesh():
    def build(key):
        model = jt.from_function(jnp.multiply, jnp.zeros(4, out_sharding=P("model")))
        return s.regressor().replace(model=model)

    with (
        jax.set_mesh(jax.make_mesh((4,), ("model",))),
        pytest.raises(ValueError, match="one device"),
    ):
        jt.sweep(build, s.amounts(), over={}, key=s.KEY, epochs=1, progress=False)
