"""A plan says what each row of a batch shows. It is an int32 array of [rows, COLUMNS].

    source -> region -> flips of the region -> resize -> window -> flips of the window -> table -> row

The window has the renderer's height and width. The region may reach outside the source, and the window
outside the resized region: there the renderer's padding shows. Only what the window shows is computed.
The flips exist twice because a flip does not commute with a resize in every bit.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

# The order is that of `struct plan_row` in csrc/pixels/render.h.
SOURCE = 0  # an index into the sources
TOP, LEFT, HEIGHT, WIDTH = 1, 2, 3, 4  # the region, in the source
RESIZED_HEIGHT, RESIZED_WIDTH = 5, 6  # the region's own size, if it is not resized
WINDOW_TOP, WINDOW_LEFT = 7, 8  # in the resized region
FLIPS = 9
COLUMNS = 10

# The bits of FLIPS.
MIRROR, UPSIDE_DOWN, MIRROR_REGION, UPSIDE_DOWN_REGION = 1, 2, 4, 8

Plan = NDArray[np.int32]


def whole(sources: ArrayLike, heights: ArrayLike, widths: ArrayLike) -> Plan:
    """A plan to fill in further: its regions are the whole sources, and its windows start at the corner."""
    plan = np.zeros((np.size(sources), COLUMNS), np.int32)
    plan[:, SOURCE] = sources
    plan[:, HEIGHT] = plan[:, RESIZED_HEIGHT] = heights
    plan[:, WIDTH] = plan[:, RESIZED_WIDTH] = widths
    return plan
