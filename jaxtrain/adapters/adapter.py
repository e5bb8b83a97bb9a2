"""What all adapters share: their functions are methods, which pickle can store."""

from typing import Any, Self


class Adapter:
    """Holds a model's structure, and never the arrays that are trained."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """As for a function, so that a model and its copy are pytrees of one structure."""
        return self


def refuse_float8(layers: str) -> ValueError:
    return ValueError(
        f"This model has float8 layers, whose scales must be overwritten by their gradients, and "
        f"an optax optimizer cannot do that. Build it without {layers}, and train it with "
        f"precision='bfloat16'."
    )
