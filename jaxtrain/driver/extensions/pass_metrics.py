"""Metrics that need all rows at once, on the training arrays as each epoch leaves the model."""

from jaxtrain.driver.evaluation.evaluator import over_pass, pass_values
from jaxtrain.driver.evaluation.rows import row_values
from jaxtrain.driver.extensions.base import Extension
from jaxtrain.driver.stepping.boundaries import Boundary
from jaxtrain.driver.stepping.logs import as_columns
from jaxtrain.store.journal import Row


class PassMetrics(Extension):
    name = "pass metrics"

    def row(self, now: Boundary) -> Row:
        feed, metrics = now.training.feed, now.programs.scorers.pass_metrics
        if not feed.rows:
            return {}
        feed.runtime.hosts.exchange()
        blocks = feed.in_order().blocks()
        values = row_values(now.programs, pass_values, now.model, now.state, blocks)
        return as_columns("train", over_pass(metrics, values))
