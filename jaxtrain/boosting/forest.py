"""The trees themselves. All XGBoost calls are here."""

import dataclasses
import json
from typing import Any

import numpy as np

from jaxtrain.boosting.table import Schema
from jaxtrain.boosting.trees import Trees

_SCHEMA = "jaxtrain_schema"


def _xgboost() -> Any:
    try:
        import xgboost
    except ImportError as error:
        raise ImportError("Boosting needs XGBoost: pip install xgboost") from error
    return xgboost


class Forest:
    """A growing booster. XGBoost keeps the margins of these tables, and adds only new trees."""

    def __init__(self, trees: Trees, schema: Schema, tables: list[np.ndarray], seed: int) -> None:
        xgboost = _xgboost()
        self._params: dict[str, Any] = dict(trees.params) | {
            "num_target": trees.columns,
            "base_score": [0.0] * trees.columns,
            "seed": seed,
            "seed_per_iteration": True,
        }
        # Rows are drawn here: XGBoost 3.2 would draw others in the first round after a resume.
        is_uniform = self._params.get("sampling_method", "uniform") == "uniform"
        self._share = self._params.pop("subsample", 1) if is_uniform else 1
        # The booster keeps the first table's labels, so XGBoost alone can recode a user's frame.
        self._matrices = [
            _matrix(schema, each) for each in (schema.labelled(tables[0]), *tables[1:])
        ]
        self._booster = xgboost.Booster(self._params, self._matrices)
        self._booster.feature_names = self._matrices[0].feature_names
        self._booster.set_attr(**{_SCHEMA: json.dumps(dataclasses.asdict(schema))})
        self._rate: float | None = None

    @property
    def rounds(self) -> int:
        return self._booster.num_boosted_rounds()

    def grow(self, gradient: np.ndarray, curvature: np.ndarray, rate: float) -> None:
        """One tree for each column, on the first table. A row whose values are 0 is left out."""
        if rate != self._rate:
            self._booster.set_param("eta", rate)
        self._rate = rate
        if self._share < 1:
            generator = np.random.default_rng([self._params["seed"], self.rounds])
            drawn = generator.random(gradient.shape, np.float32) < self._share
            gradient, curvature = gradient * drawn, curvature * drawn
        self._booster.boost(self._matrices[0], self.rounds, grad=gradient, hess=curvature)

    def limit_leaves(self, most: float) -> None:
        """Limit the values of the next trees' leaves, before the learning rate scales them."""
        self._booster.set_param("max_delta_step", most)

    def margins(self, table: int) -> np.ndarray:
        return _margins(self._booster, self._matrices[table])

    def saved(self) -> np.ndarray:
        return np.frombuffer(self._booster.save_raw("ubj"), np.uint8)

    def restore(self, saved: np.ndarray) -> None:
        self._booster = _xgboost().Booster(self._params, self._matrices, bytearray(saved))


def opened(saved: np.ndarray, rounds: int | None) -> Any:
    """A booster of the first so many rounds, or of all."""
    booster = _xgboost().Booster(model_file=bytearray(saved))
    if rounds is None or rounds == booster.num_boosted_rounds():
        return booster
    document = json.loads(booster.save_raw("json"))  # a slice would lose the categories' labels
    model = document["learner"]["gradient_booster"]["model"]
    ends = model["iteration_indptr"] = model["iteration_indptr"][: rounds + 1]
    model.update({part: model[part][: ends[-1]] for part in ("trees", "tree_info")})
    model["gbtree_model_param"]["num_trees"] = str(ends[-1])
    return _xgboost().Booster(model_file=bytearray(json.dumps(document).encode()))


def schema_of(booster: Any) -> Schema:
    return Schema(**json.loads(booster.attr(_SCHEMA)))


def margins_of(booster: Any, x: Any) -> np.ndarray:
    schema = schema_of(booster)
    return _margins(booster, _matrix(schema, schema.encode(x, "the input")))


def _matrix(schema: Schema, table: Any) -> Any:
    """XGBoost refuses names that hold these characters."""
    names = None if set("[]<") & set("".join(schema.names or [])) else schema.names
    options = {"feature_names": names, "feature_types": schema.kinds, "enable_categorical": True}
    return _xgboost().DMatrix(table, **options)


def _margins(booster: Any, matrix: Any) -> np.ndarray:
    return booster.predict(matrix, output_margin=True, validate_features=False, strict_shape=True)
