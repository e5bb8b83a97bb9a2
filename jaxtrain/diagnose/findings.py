"""What ``check`` gives back."""

import dataclasses
import textwrap
from typing import Literal, NamedTuple

_ADVICE_BYTES = 2**27  # below this, nobody is short of memory
_ADVICE = {
    "parameters": "model.freeze(select) or shard_params=True",
    "optimizer": "model.freeze(select), shard_params=True, or optax.adafactor",
    "frozen": "frozen arrays in bfloat16, or shard_params=True",
    "batch": "a smaller batch",
    "temporaries": "a smaller batch, accumulate=, precision='bfloat16' or jax.checkpoint",
}


def memory_in_words(sizes: dict[str, int]) -> str:
    parts = ", ".join(f"{name} {sizes[name] / 2**20:,.1f}" for name in _ADVICE)
    text = f"A step needs {sizes['total'] / 2**20:,.1f} MiB ({parts})."
    largest = max(_ADVICE, key=sizes.__getitem__)
    is_much = sizes["total"] >= _ADVICE_BYTES
    return f"{text} To cut the largest part, use {_ADVICE[largest]}." if is_much else text


class Finding(NamedTuple):
    """One problem or remark that ``jt.check`` reports.

    Attributes:
        level: ``"error"`` if training will go wrong, ``"warning"`` if it probably will, and
            ``"note"`` for something that is only worth knowing.
        kind: A fixed name for the kind of finding, such as ``"no_path"``, to test for in code.
        term: The name of the term concerned, or None.
        message: A description of what is wrong and how to repair it.

    >>> idle = objective.add("rank", lambda ctx: 1.0 * ctx.output.argmax(-1))
    >>> jt.check(trainer.replace(objective=idle), data).findings[0][:3]
    ('error', 'no_path', 'rank')
    """

    level: Literal["error", "warning", "note"]
    kind: str
    term: str | None
    message: str


@dataclasses.dataclass(frozen=True, repr=False)
class Checkup:
    """The result of ``jt.check``. Print it to see a table of the terms and all the findings.

    Attributes:
        findings: A list of ``jt.Finding`` objects, with the errors first.
        terms: A dict for each term, measured on one batch. It holds the term's ``value``, its
            ``mu``, its ``share`` of the summed norms of the weighted gradients, and the ``cosine``
            between its gradient and the task's.
        memory: The number of bytes that a training step needs on one device. The dict holds the
            ``total``, and its parts ``parameters``, ``optimizer``, ``frozen``, ``batch`` and
            ``temporaries``.

    >>> checkup = jt.check(trainer, data)
    >>> checkup.ok, sorted(checkup.terms["l2"])
    (True, ['cosine', 'mu', 'share', 'value'])
    """

    findings: list[Finding]
    terms: dict[str, dict[str, float]]
    memory: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.level != "error" for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        width = max(map(len, ["term", *self.terms]))
        table = [f"{'term':{width}}{'value':>12}{'mu':>12}{'gradient share':>16}{'cosine':>9}"]
        table += [
            f"{name:{width}}{row['value']:12.4g}{row['mu']:12.4g}{row['share']:16.2%}"
            f"{row['cosine']:9.2f}"
            for name, row in self.terms.items()
        ]
        table += ["", textwrap.fill(memory_in_words(self.memory), 100)] if self.memory else []
        lines = [
            textwrap.fill(f"{finding.level}: {finding.message}", 100, subsequent_indent="  ")
            for finding in self.findings
        ]
        return "\n".join([*([*table, ""] if self.terms else []), *(lines or ["Nothing found."])])
