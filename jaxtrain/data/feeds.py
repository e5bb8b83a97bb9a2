"""Choose the kind of feed that reads a data set."""

import contextlib
from typing import Any

from jaxtrain.data.arrays import ArrayFeed
from jaxtrain.data.feed import Feed, FeedRequest
from jaxtrain.data.joint_stream import JointStreamFeed
from jaxtrain.data.sampled import SamplerFeed
from jaxtrain.data.stream import StreamFeed

# The first that accepts the data gets it.
KINDS: list[type[Feed]] = [SamplerFeed, StreamFeed, ArrayFeed]


def feed_kind(data: Any) -> type[Feed]:
    return next(kind for kind in KINDS if kind.accepts(data))


def is_arrays(data: Any) -> bool:
    """Whether a data set is a fixed set of rows, which can be counted and divided."""
    return feed_kind(data) is ArrayFeed


def open_feed(data: Any, request: FeedRequest) -> contextlib.AbstractContextManager[Feed]:
    """Open a data set and check its values, as far as that needs no model."""
    kind = feed_kind(data)
    is_shared = kind is StreamFeed and request.runtime.hosts.size > 1
    return contextlib.closing((JointStreamFeed if is_shared else kind).open(data, request))
