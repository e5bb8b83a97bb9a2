"""Keras models, beside Keras's own fit."""

import copy
import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from keras import layers

import jaxtrain as jt
from jaxtrain.core.jaxprs import equations
from tests import support as s

pytestmark = pytest.mark.usefixtures("standard_dtypes", "standard_ranks")  # for Keras itself
DATA = s.amounts(8)
X, Y = DATA["x"], DATA["y"][:, None]


def dense(units, **options):
    start = np.random.default_rng(units).normal(size=(4, units)) / 2
    return layers.Dense(units, kernel_initializer=lambda *_, **__: start, **options)


def trainer_of(net, objective=None, **options):
    objective = objective or jt.Objective(jt.losses.squared_error())
    return jt.Trainer(jt.from_keras(net), objective, optax.sgd(0.05), **options)


def traced(trainer, data=DATA):
    return jax.make_jaxpr(lambda: trainer.train_step(trainer.init(s.KEY, data), data))()


class Penalised(layers.Layer):
    def call(self, x):
        self.add_loss(0.3 * keras.ops.mean(x**4))
        return x


def test_training_matches_keras_own_fit_and_leaves_the_model_alone():
    first = dense(4, kernel_regularizer=keras.regularizers.L2(0.1), activity_regularizer="l1")
    last = dense(1, kernel_constraint=keras.constraints.NonNeg())
    norms = [layers.BatchNormalization(), layers.BatchNormalization(trainable=False)]
    net = keras.Sequential([keras.Input([4]), first, Penalised(), *norms, last])
    trainer, before = trainer_of(net), net.get_weights()
    result = s.fit(trainer, DATA, epochs=3)
    trained = result.model.unwrap()
    s.assert_same(net.get_weights(), before)

    net.compile(keras.optimizers.SGD(0.05), "mse")
    losses = net.fit(X, Y, epochs=3, verbose=0).history["loss"]
    assert last.kernel.numpy().min() == 0
    s.assert_close(trained.get_weights(), net.get_weights(), atol=1e-5)
    s.assert_close(result.history["train/loss"], losses)


@pytest.mark.parametrize(("mu", "parts", "counted"), [(None, 2, 1), (0.5, 1, 0.5)])
def test_the_models_losses_count_once_whether_or_not_a_term_reads_them(mu, parts, counted):
    objective = jt.Objective(lambda ctx: 0 * ctx.output[:, 0])
    if mu is not None:
        objective = objective.add("keras", lambda ctx: ctx.features["losses"], mu)
    net = dense(1, activity_regularizer=keras.regularizers.L2(2.0))  # a layer alone
    net.build((None, 4))
    metrics = {"seen": lambda ctx: ctx.features["losses"]}
    info = s.step_once(trainer_of(net, objective, accumulate=parts, metrics=metrics), DATA)[1]
    s.assert_close(info.loss, counted * 2 * ((X @ net.kernel.numpy()) ** 2).mean())


def test_constraints_hold_at_an_evaluation_point_and_spare_frozen_arrays():
    limits = {"kernel_constraint": "non_neg", "bias_constraint": "non_neg"}
    start = {"kernel_initializer": "ones", "bias_initializer": keras.initializers.Constant(-1)}
    model = jt.from_keras(keras.Sequential([keras.Input([1]), layers.Dense(1, **limits, **start)]))
    trainer = jt.Trainer(
        model.freeze(lambda path, array: array.ndim == 1),
        jt.Objective(jt.losses.squared_error()),
        optax.contrib.schedule_free_sgd(1.0, b1=0.5),
    )
    x = np.array([[-1.0], [1.0]], np.float32)
    state = s.step_once(trainer, {"x": x, "y": -2 * x})[0]
    state = state.replace(params=[state.params[0] - 9, None])  # so that the point is negative
    s.assert_close(trainer.model_at(state).unwrap().get_weights(), [np.zeros((1, 1)), -np.ones(1)])


def test_dropout_follows_the_key_and_the_mode():
    net = keras.Sequential([keras.Input([40]), keras.layers.Dropout(0.5)])
    model, x = jt.from_keras(net), np.ones((1, 40))
    keys = [jax.random.key(n) for n in (0, 0, 1)]
    first, again, other = (model.forward(x, key, train=True)[0] for key in keys)
    s.assert_same(first, again)
    assert s.differ(first, other)
    s.assert_close(model(x), x)


def doubled(x):
    return 2 * x


class Net(keras.Model):
    """Unregistered, with a weight of its own, a closure over itself and a setting made later."""

    def __init__(self, **options):
        super().__init__(**options)
        self.parts = [layers.Dense(4, activation=doubled, kernel_initializer="ones")]
        self.w, self.scale = self.add_weight(shape=(4, 1), initializer="ones"), 1.0
        self.head = lambda x: x @ self.w

    def call(self, x):
        return self.scale * self.head(self.parts[0](x))


def subclass():
    net = Net()
    net(X)
    net.scale, net.parts[0].trainable = 0.25, False
    return net


def test_a_subclass_is_unwrapped_copied_and_pickled_with_all_that_was_set_on_it():
    net = subclass()
    model = jt.from_keras(net).replace(params=[jnp.full((4, 1), 3.0)])
    net.parts[0].trainable = True  # as before a second stage of fine-tuning
    expected = 0.25 * 2 * X.sum(1, keepdims=True) * 4 * 3
    copies = [copy.deepcopy(model), *(pickle.loads(p.dumps(model)) for p in (pickle, cloudpickle))]
    for each in [model, *copies]:
        s.assert_close([each(X), each.unwrap()(X)], [expected, expected], atol=1e-5)
        assert len(each.unwrap().trainable_weights) == 1
    assert len(net.trainable_weights) == 3
    s.assert_close(net(X), expected / 3, atol=1e-5)


def test_an_unwrapped_model_trains_on_in_keras_and_saves(tmp_path):
    net = keras.Sequential([keras.Input([4]), layers.Dense(1, kernel_initializer="ones")])
    net = keras.Model(net.inputs[0], net(net.inputs[0]))
    net.compile(keras.optimizers.SGD(0.05, momentum=0.5), "mse")
    net.train_on_batch(X, Y)
    before, twin = net.get_weights(), jt.from_keras(net).unwrap()
    twin.train_on_batch(X, Y)
    s.assert_same(net.get_weights(), before)
    net.train_on_batch(X, Y)
    twin.save(tmp_path / "twin.keras")
    s.assert_same(keras.saving.load_model(tmp_path / "twin.keras").get_weights(), net.get_weights())


def test_bfloat16_reaches_every_product_of_training_and_none_of_evaluation():
    def products(program):
        found = [e for e in equations(program.jaxpr) if e.primitive is jax.lax.dot_general_p]
        return {v.aval.dtype.name for equation in found for v in equation.invars}

    recurrent = [keras.Input([4]), layers.Reshape([4, 1]), layers.GRU(4), dense(1)]
    for net in (subclass(), keras.Sequential(recurrent)):
        trainer = trainer_of(net, precision="bfloat16")
        state = jax.eval_shape(lambda: trainer.init(s.KEY, DATA))  # noqa: B023
        assert products(jax.make_jaxpr(trainer.train_step)(state, DATA)) == {"bfloat16"}
        assert products(jax.make_jaxpr(trainer.eval_step)(state, DATA)) == {"float32"}


def test_bfloat16_keeps_the_ids_in_a_float_column():
    class ByID(keras.Model):
        def __init__(self):
            super().__init__()
            self.first = keras.layers.Lambda(lambda x: x[:, 0])
            self.table = keras.layers.Embedding(1008, 1, embeddings_initializer="zeros")

        def call(self, x):
            return self.table(self.first(x))

    x, net = np.arange(1000.0, 1008.0)[:, None], ByID()
    net(x)
    (table,) = s.fit(trainer_of(net, precision="bfloat16"), (x, np.ones(8)), epochs=1).model.params
    assert np.flatnonzero(table).tolist() == list(range(1000, 1008))


@pytest.mark.parametrize(
    "centring",
    [
        lambda: layers.Normalization(mean=2003.5, variance=1.0),
        lambda: layers.Rescaling(1.0, -2003.5),
        lambda: layers.BatchNormalization(gamma_initializer=keras.initializers.Constant(5.25**0.5)),
    ],
)
def test_bfloat16_centres_a_column_of_years_before_it_is_rounded(centring):
    years, last = np.arange(2000.0, 2008.0)[:, None], layers.Dense(1, kernel_initializer="ones")
    model = jt.from_keras(keras.Sequential([keras.Input([1]), centring(), last]))
    output = jax.jit(lambda x: model.forward(x, s.KEY, train=True, dtype="bfloat16")[0])(years)
    assert output.dtype == jnp.bfloat16
    s.assert_close(output.astype(float), years - 2003.5, atol=0.03)


def test_bfloat16_rounds_nothing_at_the_door_of_a_layer_that_holds_others():
    years = np.arange(2000.0, 2008.0)[None, :, None]
    inner = [layers.Rescaling(1.0, -2003.5), layers.Dense(1, kernel_initializer="ones")]
    each = layers.TimeDistributed(keras.Sequential(inner))
    model = jt.from_keras(keras.Sequential([keras.Input([8, 1]), each]))
    output = jax.jit(lambda x: model.forward(x, s.KEY, train=True, dtype="bfloat16")[0])(years)
    s.assert_close(output.astype(float), years - 2003.5)


def test_a_mask_on_the_output_must_reach_the_task():
    net = keras.Sequential(
        [keras.Input([3], dtype="int32"), layers.Embedding(4, 2, mask_zero=True)]
    )
    x = np.array([[1, 2, 0], [3, 0, 0]])
    data, loss = {"x": x, "y": x % 2}, jt.losses.cross_entropy()
    with pytest.raises(ValueError, match=r"padding.*jt\.masked"):
        s.fit(trainer_of(net, jt.Objective(loss)), data)
    trainer = trainer_of(net, jt.Objective(jt.masked(loss, lambda batch: batch["x"] != 0)))
    tokens = x[x != 0]
    expected = s.cross_entropy(net.get_weights()[0][tokens], tokens % 2).mean()
    in_keras = keras.losses.SparseCategoricalCrossentropy(True)(data["y"], net(x))
    s.assert_close([s.step_once(trainer, data)[1].loss, in_keras], [expected, expected])
    with pytest.raises(ValueError, match=r"padding.*'accuracy'"):
        s.fit(trainer.replace(metrics={"accuracy": jt.metrics.accuracy()}), data)
    s.assert_close(
        jt.expected(trainer, trainer.model, {"x": x}),
        np.exp(s.log_softmax(net.get_weights()[0][x])),
    )


def start_and_first_step():
    """The kernel of `dense(1)`, before and after a step of `trainer_of`."""
    start = np.random.default_rng(1).normal(size=(4, 1)) / 2
    return start, start - 0.05 * 2 * X.T @ (X @ start - Y) / len(X)


@pytest.mark.parametrize("method", ["train_step", "compute_loss"])
def test_a_method_that_only_keras_fit_calls_is_refused_in_training(method):
    own = type("Own", (keras.Sequential,), {method: lambda *arguments, **keywords: 1 / 0})
    net, (start, stepped) = (
        own([keras.Input([4]), dense(1, use_bias=False)]),
        start_and_first_step(),
    )
    s.assert_close(jt.from_keras(net)(X), X @ start)
    with pytest.raises(ValueError, match=f"its own {method}.*keras.Sequential"):
        s.fit(trainer_of(net), DATA)
    repaired = trainer_of(keras.Sequential([keras.Input([4]), net]))
    s.assert_close(s.fit(repaired, DATA, epochs=1).model.params, stepped)


def test_float16_is_refused_unless_the_trainer_computes_in_bfloat16():
    net = keras.Sequential([keras.Input([4]), dense(1, use_bias=False, dtype="mixed_float16")])
    with pytest.raises(ValueError, match=r"float16.*mixed_bfloat16.*precision='bfloat16'"):
        s.fit(trainer_of(net), DATA)
    result = s.fit(trainer_of(net, precision="bfloat16"), DATA, epochs=1)
    s.assert_close(result.model.params, start_and_first_step()[1], atol=5e-3)


def test_float8_layers_are_refused():
    net = keras.Sequential([keras.Input([4]), dense(1)])
    model = jt.from_keras(net)
    net.quantize("float8")
    with pytest.raises(ValueError, match="float8 layers"):
        traced(trainer_of(net))
    with pytest.raises(ValueError, match="Wrap it again"):
        model(X)


def test_levenberg_marquardt_takes_a_model_without_losses_or_constraints_of_its_own():
    def fitted(**options):
        net = keras.Sequential([keras.Input([4]), dense(1, use_bias=False, **options)])
        trainer = trainer_of(net).replace(optimizer=jt.optimizers.levenberg_marquardt(1e-6))
        return s.fit(trainer, DATA, epochs=1, batch_size=None).model.params[0]

    s.assert_close(fitted(), np.linalg.lstsq(X, Y)[0], atol=1e-4)
    with pytest.raises(ValueError, match="losses of its own"):
        fitted(kernel_regularizer="l1")
    with pytest.raises(ValueError, match="constrains its parameters"):
        fitted(kernel_constraint="non_neg")


def pooled_sigmoids(pooling):
    return [layers.RepeatVector(4), dense(1, activation="sigmoid"), pooling, layers.Flatten()]


@pytest.mark.parametrize(
    ("last", "scorer"),
    [
        (lambda: [dense(1, activation="sigmoid"), layers.Flatten()], "binary_cross_entropy"),
        (lambda: [dense(2), layers.Softmax()], "cross_entropy"),
        (lambda: [dense(2, activation="softmax"), layers.Dropout(0.1)], "cross_entropy"),
        (lambda: [dense(1, activation="exponential")], "poisson"),
        (lambda: [dense(1, activation="exponential")], "tweedie"),
        (lambda: [dense(1, activation="sigmoid")], "accuracy"),
        (lambda: pooled_sigmoids(layers.MaxPooling1D(4)), "accuracy"),
        (lambda: pooled_sigmoids(layers.AveragePooling1D(4)), "accuracy"),
        (lambda: pooled_sigmoids(layers.GlobalAveragePooling1D()), "accuracy"),
    ],
)
def test_probabilities_are_refused_where_logits_are_taken(last, scorer):
    made = getattr(jt.metrics if scorer == "accuracy" else jt.losses, scorer)()
    net = keras.Sequential([keras.Input([4]), *last()])
    trainer = trainer_of(net, jt.Objective(lambda ctx: ctx.output[:, 0]), metrics={"own": made})
    with pytest.raises(
        ValueError, match="ends in a sigmoid, a softmax or an exponential, but 'own' takes logits"
    ):
        s.fit(trainer, (X, 1 * (Y[:, 0] > 0)))


@pytest.mark.parametrize(
    "last",
    [
        lambda z, training: z if training else jax.nn.softmax(z),
        lambda z, _: jax.nn.sigmoid(z) / 0.1,
    ],
)
def test_a_squashed_value_that_the_loss_does_not_get_is_no_probability(last):
    class Last(layers.Layer):
        def call(self, z, training=False):
            return last(z, training)

    net, y = keras.Sequential([keras.Input([4]), dense(2), Last()]), 1 * (Y[:, 0] > 0)
    found = s.fit(trainer_of(net, jt.Objective(jt.losses.cross_entropy())), (X, y), epochs=1)
    expected = s.cross_entropy(np.asarray(net(X, training=True)), y).mean()
    s.assert_close(found.history["train/task"][0], expected)


def test_a_softmax_in_evaluation_alone_is_refused_if_the_model_is_validated():
    class Last(layers.Layer):
        def call(self, z, training=False):
            return z if training else jax.nn.softmax(z)

    net, data = keras.Sequential([keras.Input([4]), dense(2), Last()]), (X, 1 * (Y[:, 0] > 0))
    with pytest.raises(ValueError, match="ends in a sigmoid, a softmax or an exponential"):
        s.fit(trainer_of(net, jt.Objective(jt.losses.cross_entropy())), data, valid=data)


def test_a_normalization_has_the_statistics_that_were_loaded(tmp_path):
    adapted, blank = (
        keras.Sequential([keras.Input([4]), layers.Normalization(), dense(1)]) for _ in "ab"
    )
    adapted.layers[0].adapt(X)
    trained = s.fit(trainer_of(adapted), DATA, run_dir=tmp_path).model
    expected = (X - X.mean(0)) / X.std(0) @ np.asarray(trained.params[0]) + trained.params[1][0]
    adapted.layers[0].adapt(X + 9)
    loaded = jt.load(tmp_path, jt.from_keras(blank)).model
    s.assert_close([trained(X), loaded(X), loaded.unwrap()(X)], [expected] * 3, atol=1e-5)
    late = trainer_of(blank)
    blank.layers[0].adapt(X)
    with pytest.raises(ValueError, match="adapted after its model was wrapped"):
        s.fit(late, DATA)


def test_weights_are_not_matched_by_position_under_other_trainable_flags(tmp_path):
    def freezing(number):
        net = keras.Sequential([keras.Input([4]), dense(4), dense(4), dense(1)])
        net.layers[number].trainable = False
        return trainer_of(net)

    state = s.fit(freezing(0), DATA, run_dir=tmp_path).state
    s.assert_same(jt.load(tmp_path, freezing(0)).model.params, state.params)
    with pytest.raises(jt.RunDirectoryError, match="other layers set to trainable"):
        jt.load(tmp_path, freezing(1))
    with pytest.raises(ValueError, match="other layers set to trainable"):
        s.fit(freezing(1), DATA, state=state)


def test_probabilities_serve_where_they_are_meant_or_turned_back():
    net = keras.Sequential([keras.Input([4]), dense(2, activation="softmax")])
    loss, y = jt.losses.cross_entropy(), 1 * (Y[:, 0] > 0)
    metrics = {"accuracy": jt.metrics.accuracy()}
    metrics["within"] = lambda ctx: loss(ctx.replace(output=jnp.log(ctx.output)))
    trainer = trainer_of(net, jt.Objective(jt.head(loss, output=jnp.log)), metrics=metrics)
    p = np.asarray(net(X))
    entropy = -np.log(p[np.arange(8), y]).mean()
    expected = {"task": entropy, "accuracy": np.mean(p.argmax(1) == y), "within": entropy}
    s.assert_close(jt.evaluate(trainer, trainer.model, (X, y)), expected)


def test_inner_layers_train_even_if_call_has_no_training_argument():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm, self.last = layers.BatchNormalization(momentum=0.5), dense(1)

        def call(self, x):
            return self.last(self.norm(x))

    net = Net()
    net(X)
    s.assert_close(s.fit(trainer_of(net), DATA, epochs=1).model.state[0], X.mean(0) / 2)
