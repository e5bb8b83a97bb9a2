"""Train JAX models on a task loss plus mu-weighted regularizers."""

from jaxtrain import (
    augment,
    averages,
    boosting,
    combiners,
    losses,
    metrics,
    mu,
    optimizers,
    penalties,
    preprocess,
    reweighting,
)
from jaxtrain.adapters.equinox import from_equinox
from jaxtrain.adapters.function import from_function
from jaxtrain.adapters.keras import from_keras
from jaxtrain.adapters.linen import from_linen
from jaxtrain.adapters.nnx import from_nnx
from jaxtrain.core.batch.checks import DataError, require_rows
from jaxtrain.core.batch.whole import whole
from jaxtrain.core.errors import TrainingWarning
from jaxtrain.core.model import Model, Preprocess
from jaxtrain.core.sampler import Sampler
from jaxtrain.core.state import StepInfo, TrainState
from jaxtrain.core.stopping import EarlyStopping, StoppingState
from jaxtrain.core.terms.combinators import across, head, masked
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.controller import Controller, Signals
from jaxtrain.core.terms.objective import Objective
from jaxtrain.core.terms.shared import teacher
from jaxtrain.core.terms.squares import squared
from jaxtrain.core.terms.term import Metric, Term
from jaxtrain.data.order import batches
from jaxtrain.data.sources import Source
from jaxtrain.devices.hosts import PeerError
from jaxtrain.diagnose.check import check
from jaxtrain.diagnose.findings import Checkup, Finding
from jaxtrain.diagnose.rates import RateSearch, find_rate
from jaxtrain.driver import callbacks
from jaxtrain.driver.callbacks.events import Callback, Event, Stop
from jaxtrain.driver.evaluation.evaluate import evaluate, expected, row_losses
from jaxtrain.driver.evaluation.predict import predict
from jaxtrain.driver.fit import fit
from jaxtrain.driver.limits import TargetReport
from jaxtrain.driver.load import SavedRun, load
from jaxtrain.driver.result import Result, StopReason
from jaxtrain.driver.stepping.nonfinite import NonFiniteError
from jaxtrain.optimizers.players import Player, alternate
from jaxtrain.pooling import max_pool
from jaxtrain.setup.validation import Validation
from jaxtrain.store.errors import RunDirectoryError, SaveError
from jaxtrain.store.export import export
from jaxtrain.study.results import Member, Study
from jaxtrain.study.sweep import sweep
from jaxtrain.trainer import Trainer

__version__ = "0.2.0"

__all__ = [
    "Callback",
    "Checkup",
    "Context",
    "Controller",
    "DataError",
    "EarlyStopping",
    "Event",
    "Finding",
    "Member",
    "Metric",
    "Model",
    "NonFiniteError",
    "Objective",
    "PeerError",
    "Player",
    "Preprocess",
    "RateSearch",
    "Result",
    "RunDirectoryError",
    "Sampler",
    "SaveError",
    "SavedRun",
    "Signals",
    "Source",
    "StepInfo",
    "Stop",
    "StopReason",
    "StoppingState",
    "Study",
    "TargetReport",
    "Term",
    "TrainState",
    "Trainer",
    "TrainingWarning",
    "Validation",
    "across",
    "alternate",
    "augment",
    "averages",
    "batches",
    "boosting",
    "callbacks",
    "check",
    "combiners",
    "evaluate",
    "expected",
    "export",
    "find_rate",
    "fit",
    "from_equinox",
    "from_function",
    "from_keras",
    "from_linen",
    "from_nnx",
    "head",
    "load",
    "losses",
    "masked",
    "max_pool",
    "metrics",
    "mu",
    "optimizers",
    "penalties",
    "predict",
    "preprocess",
    "require_rows",
    "reweighting",
    "row_losses",
    "squared",
    "sweep",
    "teacher",
    "whole",
]
