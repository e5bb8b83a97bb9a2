"""Data augmentation, for ``jt.Trainer(augment=)``.

Each returns a function ``(key, batch) -> batch`` that executes on the device, and draws new random
numbers for every row. Images are in ``batch["x"]``, with the shape ``[rows, height, width]`` or
``[rows, height, width, channels]``. For ``[rows, channels, height, width]``, as in Equinox and
PyTorch, pass ``channels_first=True``. A shape that could be either, such as ``[rows, 48, 64, 13]``,
is refused until ``channels_first`` says which it is.

The geometric augmentations can move label maps and masks with the image, by nearest-neighbour
resampling. Name them in ``maps``, each with a fill value, as in ``maps={"y": 255, "mask": False}``.
The fill value goes into pixels that come from outside the image, so choose one that ``jt.masked``
leaves out. A name may be a path into a dict, such as ``"y/depth"``. Values are moved but
never changed, so coordinates and directions, such as boxes or optical flow, need a function of your
own.
"""

import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.arguments import check_choice, check_count, check_number
from jaxtrain.core.batch.layout import ends_in_channels
from jaxtrain.core.batch.rows import Batch, is_whole, row_count
from jaxtrain.core.factories import factory
from jaxtrain.core.promotion import as_float, users_call
from jaxtrain.core.pytrees import Scalar, is_float, named_leaves, path_name
from jaxtrain.core.step.batch import Augment, BlendingAugment

__all__ = ["chain", "elastic", "flip", "mixup", "rotate", "scale", "shift"]

Maps: TypeAlias = Mapping[str, float] | None
# Changes one [height, width, channels] array: an image, or with a fill, a map.
Change: TypeAlias = Callable[[jax.Array, jax.Array, float | None], jax.Array]


@factory
def chain(*augments: Augment) -> Augment:
    """Apply several augmentations in order.

    Appending another one does not change the random numbers that the earlier ones draw.

    >>> augment = jt.augment.chain(jt.augment.flip(), jt.augment.shift(4))
    """

    def augment(key: jax.Array, batch: Batch) -> Batch:
        for number, step in enumerate(augments):
            batch = users_call(step, jax.random.fold_in(key, number), batch)
        return batch

    blends = any(isinstance(step, BlendingAugment) for step in augments)
    return BlendingAugment(augment) if blends else augment


@factory
def flip(
    probability: Scalar = 0.5,
    *,
    vertical: bool = False,
    maps: Maps = None,
    channels_first: bool | None = None,
) -> Augment:
    """Mirror each image with this probability: left to right, or top to bottom if ``vertical``.

    >>> augment = jt.augment.flip()
    """
    check_number("probability", probability, 0, 1)

    def change(key: jax.Array, image: jax.Array, fill: float | None) -> jax.Array:
        mirrored = jnp.flip(image, 0 if vertical else 1)
        return jnp.where(jax.random.bernoulli(key, probability), mirrored, image)

    return _each_image(change, maps, channels_first)


@factory
def shift(pixels: Scalar = 4, *, maps: Maps = None, channels_first: bool | None = None) -> Augment:
    """Move an image by up to ``pixels`` whole pixels along each axis, mirroring at the edges.

    >>> augment = jt.augment.shift(2)
    """
    check_number("pixels", pixels, least=0)

    def change(key: jax.Array, image: jax.Array, fill: float | None) -> jax.Array:
        for axis, move in enumerate(jax.random.randint(key, (2,), -pixels, pixels + 1)):
            size = image.shape[axis]
            index = (jnp.arange(size) + move) % (2 * size)
            image = jnp.take(image, jnp.minimum(index, 2 * size - 1 - index), axis, mode="clip")
        return image

    return _each_image(change, maps, channels_first)


@factory
def scale(
    amount: Scalar = 0.15, *, maps: Maps = None, channels_first: bool | None = None
) -> Augment:
    """Stretch each axis about the centre, by its own random factor within ``amount`` of 1.

    >>> augment = jt.augment.scale(0.1)
    """
    check_number("amount", amount, 0, 0.99)

    def source(key: jax.Array, grid: jax.Array) -> jax.Array:
        return grid / (1 + jax.random.uniform(key, (2, 1, 1), minval=-amount, maxval=amount))

    return _warp(source, maps, channels_first)


@factory
def rotate(
    degrees: Scalar = 15.0, *, maps: Maps = None, channels_first: bool | None = None
) -> Augment:
    """Rotate each image about its centre, by a random angle of up to ``degrees`` either way.

    >>> augment = jt.augment.rotate(10)
    """
    check_number("degrees", degrees, 0, 180)

    def source(key: jax.Array, grid: jax.Array) -> jax.Array:
        angle = jnp.deg2rad(jax.random.uniform(key, minval=-degrees, maxval=degrees))
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        return jnp.stack([cos * grid[0] - sin * grid[1], sin * grid[0] + cos * grid[1]])

    return _warp(source, maps, channels_first)


@factory
def elastic(
    strength: Scalar = 0.5,
    sigma: Scalar = 4.0,
    *,
    maps: Maps = None,
    channels_first: bool | None = None,
) -> Augment:
    """Apply an elastic distortion, which displaces the pixels by a smooth random field.

    The field is uniform noise between -1 and 1, blurred by a Gaussian with a standard deviation of
    ``sigma`` pixels, and multiplied by ``strength`` and by the length of the image's side.

    >>> augment = jt.augment.elastic(strength=0.5, sigma=4.0)
    """
    check_number("strength", strength, least=0)
    check_number("sigma", sigma, least=0.1)

    def blur(size: int) -> jax.Array:
        distance = jnp.arange(size)[:, None] - jnp.arange(size)[None, :]
        mass = jnp.exp(-0.5 * (jnp.arange(1 - size, size) / sigma) ** 2).sum()
        return jnp.exp(-0.5 * (distance / sigma) ** 2) / mass

    def source(key: jax.Array, grid: jax.Array) -> jax.Array:
        _, height, width = grid.shape
        field = blur(height) @ jax.random.uniform(key, grid.shape, minval=-1) @ blur(width)
        return grid + strength * jnp.array([height, width], field.dtype)[:, None, None] * field

    return _warp(source, maps, channels_first)


@factory
def mixup(alpha: Scalar = 0.4, *, classes: int | None = None) -> Augment:
    """Blend each row's inputs and targets with those of another row, all in the same proportion.

    A row keeps the fraction ``max(b, 1 - b)`` of itself, where b is drawn from Beta(alpha, alpha).
    ``x`` may have any shape. If ``y`` holds class numbers, give the number of ``classes``, so that
    they can be made one-hot. Floating-point arrays are blended as they are, and any other integers
    are refused, since they may be ids.

    A row keeps its own ``weight``, its ``group``, and any key that begins with ``_``. Its partner
    is drawn in proportion to the weights, so a weight of 2 acts as a repeated row does.

    >>> augment = jt.augment.mixup(0.4, classes=10)
    """
    check_number("alpha", alpha, least=1e-3)
    if classes is not None:
        check_count("classes", classes, least=2)

    def augment(key: jax.Array, batch: Batch) -> Batch:
        if "exposure" in batch:
            raise ValueError("mixup cannot blend counts with exposure. Use rates with a weight.")
        if is_whole(batch):
            raise ValueError("mixup blends rows, and a batch in jt.whole has none. Leave it out.")
        rows = row_count(batch)
        share_key, partner_key = jax.random.split(key)
        partner = _partners(partner_key, rows, batch.get("weight"))
        share = symmetric_beta(share_key, alpha, rows)
        share = jnp.maximum(share, 1 - share)

        def blend(path: jax.tree_util.KeyPath, values: jax.Array) -> jax.Array:
            if (name := path_name(path)) in ("weight", "group") or _stays(name):
                return values
            values = _amounts(name, _soft_targets(values, classes) if name == "y" else values)
            own = share.reshape(-1, *[1] * (values.ndim - 1)).astype(values.dtype)
            return own * values + (1 - own) * values[partner]

        return jax.tree.map_with_path(blend, batch)

    return BlendingAugment(augment)


def symmetric_beta(key: jax.Array, alpha: Scalar, count: int) -> jax.Array:
    """Exact draws of Beta(alpha, alpha), from Student's t in polar form.

    ``jax.random.beta`` samples by rejection, which takes seconds to compile.
    """
    radial, turn = jax.random.uniform(key, (2, count))
    cos = jnp.cos(2 * jnp.pi * turn)
    t_squared = jnp.expm1(-jnp.log(radial) / alpha) * cos**2  # over its degrees of freedom
    return (1 + jnp.sign(cos) / jnp.sqrt(1 + 1 / t_squared)) / 2


def _partners(key: jax.Array, rows: int, weight: jax.Array | None) -> jax.Array:
    """Draw one row from each equal slice of the total weight. Equal weights give a permutation."""
    order = jax.random.permutation(key, rows)
    if weight is None:
        return order
    ends = jnp.cumsum(as_float(weight))
    shares = (order + 1 - jax.random.uniform(jax.random.fold_in(key, 1), (rows,))) / rows
    return jnp.searchsorted(ends, ends[-1] * shares)


def _soft_targets(y: jax.Array, classes: int | None) -> jax.Array:
    if classes is not None and math.prod(y.shape[1:]) == 1:
        return jax.nn.one_hot(y.reshape(-1).astype(jnp.int32), classes)
    if classes is not None and classes not in y.shape[1:]:  # a map of class numbers
        return jax.nn.one_hot(y.astype(jnp.int32), classes)
    if jnp.issubdtype(y.dtype, jnp.integer) and y.shape[1:] != (classes,):
        raise ValueError(
            "mixup cannot tell whether the integers in 'y' are class numbers. If so, pass "
            "classes=, or make them one-hot floats; if they are amounts or 0/1 targets of one "
            "logit, convert them to floats."
        )
    return y * 1.0


def _amounts(name: str, values: jax.Array) -> jax.Array:
    is_pixel = name.partition("/")[0] == "x" and values.dtype.name in ("uint8", "bool")
    if not (is_pixel or jnp.issubdtype(values.dtype, jnp.inexact)):
        raise ValueError(
            f"mixup cannot blend {name!r}, which is {values.dtype} and so may hold ids or labels. "
            f"Convert amounts to floats, and labels to one-hot floats. To leave it as it is in "
            f"each row, begin its name with '_'."
        )
    return values * 1.0


def _stays(name: str) -> bool:
    return "/_" in f"/{name}"


def _each_image(change: Change, maps: Maps, channels_first: bool | None) -> Augment:
    if not isinstance(maps, Mapping | None):
        raise TypeError(f"maps must give each key a fill, as in {{'y': 255}}; got {maps!r}.")

    def augment(key: jax.Array, batch: Batch) -> Batch:
        if "x" not in batch:
            raise ValueError(
                f"This augmentation moves the images 'x', but the data has only {sorted(batch)}. "
                f"It runs before prepare, so put them under 'x'."
            )
        x, size = batch["x"], _image_size(batch["x"], channels_first)
        keys, leaves = jax.random.split(key, len(x)), named_leaves(batch)
        for name, fill in {"x": None, **_checked_maps(leaves, maps, size)}.items():
            shape = leaves[name].shape
            # A map may have its channels on the other side from the image's.
            is_first = shape[-2:] == size and (channels_first or shape[1:3] != size)
            images = leaves[name].reshape(len(x), *((-1, *size) if is_first else (*size, -1)))
            images = jnp.moveaxis(images, 1, -1) if is_first else images
            images = jax.vmap(lambda key, image, fill=fill: change(key, image, fill))(keys, images)
            leaves[name] = (jnp.moveaxis(images, -1, 1) if is_first else images).reshape(shape)
        return jax.tree.unflatten(jax.tree.structure(batch), leaves.values())

    return augment


def _image_size(x: jax.Array, channels_first: bool | None) -> tuple[int, ...]:
    if getattr(x, "ndim", None) not in (3, 4):
        raise ValueError(
            f"Image augmentation needs 'x' as [rows, height, width], or with channels last or "
            f"first, got {jax.tree.map(jnp.shape, x)}. Reshape it."
        )
    if x.ndim == 4 and channels_first is None and not ends_in_channels(x.shape):
        raise ValueError(
            f"The shape {x.shape} of 'x' does not plainly have the channels last. Pass "
            f"channels_first=True to each geometric augmentation if it is [rows, channels, "
            f"height, width], or channels_first=False if it is [rows, height, width, channels]."
        )
    return x.shape[-2:] if channels_first else x.shape[1:3]


def _checked_maps(
    leaves: dict[str, jax.Array], maps: Maps, size: tuple[int, ...]
) -> Mapping[str, float]:
    shapes = {name: leaf.shape[1:] for name, leaf in leaves.items() if name != "x"}
    alike = [name for name, shape in shapes.items() if size in (shape[:2], shape[-2:])]
    for name, fill in (maps or {}).items():
        check_choice(f"A key in maps, which must be {size} like the image,", name, alike)
        number = np.array(np.nan_to_num(fill, nan=0.5))
        if not is_float(leaves[name]) and number.astype(leaves[name].dtype) != fill:
            raise ValueError(
                f"{name!r} is {leaves[name].dtype}, which cannot hold the fill {fill}. Choose "
                f"another fill, or a wider type."
            )
    flattened = {math.prod(size), math.prod(leaves["x"].shape[1:])}
    for name, shape in shapes.items() if maps != {} else ():
        if name in (maps or {}) or _stays(name):
            continue
        if name in alike:
            raise ValueError(
                f"{name!r} has the image's height and width, but augmentation would move the "
                f"image without it. Pass maps={{{name!r}: fill}} to each geometric augmentation, "
                f"with a fill that jt.masked leaves out; or maps={{}} if nothing should move. To "
                f"keep just this array still, begin its name with '_'."
            )
        if sum(length > 1 for length in shape) > 1 or math.prod(shape) in flattened:
            raise ValueError(
                f"{name!r} has rows of shape {shape}, so it may hold a map or positions, which "
                f"would no longer match an image that has moved. Give a map the image's size "
                f"{size} and name it in maps=, or move positions in a function of your own. If it "
                f"should stay as it is, pass maps={{}}, or begin its name with '_'."
            )
    return maps or {}


def _warp(
    source: Callable[[jax.Array, jax.Array], jax.Array], maps: Maps, channels_first: bool | None
) -> Augment:
    """Sample at ``source(key, grid)``, in pixels from the centre. Outside, an image is 0."""

    def change(key: jax.Array, image: jax.Array, fill: float | None) -> jax.Array:
        centre = (jnp.array(image.shape[:2])[:, None, None] - 1) / 2
        points = list(source(key, jnp.indices(image.shape[:2], centre.dtype) - centre) + centre)
        if fill is not None:
            rows, columns = (jnp.round(along).astype(jnp.int32) for along in points)
            filler = np.array(fill).astype(image.dtype).item()
            return image.at[rows, columns].get(
                mode="fill", fill_value=filler, wrap_negative_indices=False
            )
        image = image if is_float(image) else image.astype(float)

        def sample(channel: jax.Array) -> jax.Array:
            return jax.scipy.ndimage.map_coordinates(channel.astype(centre.dtype), points, order=1)

        return jax.vmap(sample, in_axes=2, out_axes=2)(image).astype(image.dtype)

    return _each_image(change, maps, channels_first)
