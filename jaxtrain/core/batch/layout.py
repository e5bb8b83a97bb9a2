"""When the shape of a batch shows where its channels are. Any other layout must be declared."""

_COLOURS = 4  # grey, grey with alpha, RGB and RGBA


def ends_in_channels(shape: tuple[int, ...]) -> bool:
    """Whether the last axis of ``[rows, ...]`` is plainly that of the columns or the channels.

    It must be shorter than the other axes of a row. An image with many channels on its first axis
    can also have such a shape, unless the last axis is no longer than a colour or the others are
    equal, as the sides of a square are.
    """
    others, last = shape[1:-1], shape[-1]
    if not others or last == 1:
        return True
    return last < min(others) and (last <= _COLOURS or len(set(others)) == 1)
