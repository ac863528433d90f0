"""Rounds values to two bits: a sign, and which of their block's two magnitudes.

Each magnitude is the mean of the values that it stands for. So the error is never larger than the
values, which is what error feedback needs to stay bounded. Decoding is a look-up, and so exact.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Codes = NDArray[np.uint8]  # bit 0: the large magnitude; bit 1: negative
Magnitudes = NDArray[np.uint16]  # for each block the small and the large one, as bfloat16

# Smaller magnitudes become 0. Sums of the rest are never denormal, which some machines flush.
SMALLEST = 2.0**-100
_SMALLEST_BITS = int(np.float32(SMALLEST).view(np.uint32)) >> 16
_INFINITY_BITS = 0x7F80


def quantize(blocks: Floats) -> tuple[Codes, Magnitudes]:
    """Each row of finite values is a block."""
    sizes, length = np.abs(blocks), blocks.shape[1]
    peaks = np.maximum(sizes.max(axis=1, keepdims=True), np.float32(SMALLEST))
    sizes /= peaks  # so that no square or sum overflows
    # The root mean square is close to the best split for bell-shaped values. In a block with many
    # zeros, such as padding or unused rows, the small magnitude is spent on keeping them zero.
    split = np.sqrt(np.einsum("ij,ij->i", sizes, sizes) / np.float32(length))
    sums, nonzero = sizes.sum(axis=1), np.count_nonzero(sizes, axis=1)
    keeps_zeros = 4 * nonzero <= 3 * length
    split[keeps_zeros] = (sums / np.maximum(2 * nonzero, 1))[keeps_zeros]
    large = sizes > split[:, None]
    counts = np.count_nonzero(large, axis=1)
    large_sums = np.einsum("ij,ij->i", sizes, large, dtype=np.float32)
    small_sums = np.where(keeps_zeros, 0, np.maximum(sums - large_sums, 0))
    means = np.stack(
        [small_sums / np.maximum(length - counts, 1), large_sums / np.maximum(counts, 1)], axis=1
    )
    magnitudes = np.minimum(means, 1).astype(np.float32) * peaks
    nearest = (magnitudes.view(np.uint32) + np.uint32(0x8000)) >> 16
    bits = np.minimum(nearest, _INFINITY_BITS - 1).astype(np.uint16)
    bits[bits < _SMALLEST_BITS] = 0
    return large.view(np.uint8) | np.signbit(blocks).view(np.uint8) << 1, bits


def levels(magnitudes: Magnitudes) -> Floats:
    """For each block, the values of the codes 0 to 3. Raises `ValueError` for impossible ones."""
    if ((magnitudes >= _INFINITY_BITS) | ((magnitudes < _SMALLEST_BITS) & (magnitudes > 0))).any():
        raise ValueError("a chunk with an impossible magnitude")
    sizes = (magnitudes.astype(np.uint32) << 16).view(np.float32)
    return np.concatenate([sizes, 0 - sizes], axis=1)


def look_up(table: Floats, codes: Codes) -> Floats:
    """The values of each block's codes, by its row of `levels`."""
    rows = np.arange(0, table.size, 4, dtype=np.int32)[:, None]
    values: Floats = table.ravel().take(rows + codes)
    return values
