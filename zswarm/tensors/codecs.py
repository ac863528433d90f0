"""The `Codec` interface, and the built-in codecs that turn a chunk of values into bytes.

docs/compression.md states each codec's format and error.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any

import lz4.block
import numpy as np
import torch
from torch import Tensor

from zswarm.tensors import two_bit
from zswarm.tensors.memory import bytes_of, tensor_over

_BLOCK = 128


class Codec(ABC):
    """A way to encode chunks. Subclass it and pass an instance as `compression`.

    Values are contiguous one-dimensional CPU tensors. A lossless codec gets them in the tensors'
    own dtype. A lossy one gets finite float32 (float64 for float64 tensors), and never sees
    integer or bool tensors. Methods are called from several threads at once.

    Attributes:
        name: Identifies the format, and its settings if it has any, among peers.
        lossless: Whether decoding returns exactly what was encoded.
        block: A power of two. Each tensor is padded with zeros to a multiple of it, so every
            run of `block` values comes from one tensor.
    """

    name: str
    lossless: bool = False
    block: int = 1

    @abstractmethod
    def encode(self, values: Tensor) -> Any:
        """Encode one chunk.

        Args:
            values: The chunk, whose length is a multiple of `block`. A user's codec gets a copy.

        Returns:
            Bytes, or anything else with the buffer protocol, of at most 16 MiB.

        Raises:
            Exception: Any error fails this peer's `step()` with a `RoundError`, whose cause it
                is. The tensors stay untouched.
        """

    @abstractmethod
    def decode(self, payload: memoryview, out: Tensor) -> None:
        """Decode one chunk. The same payload must give the same bits on every machine.

        Args:
            payload: What `encode` returned on some peer. It came over the network, so check it.
            out: The tensor to fill, with the length and dtype that `encode` was given.

        Raises:
            ValueError: The payload is invalid. The peer that sent it is blamed, as it is for any
                other exception from a user's codec.
        """

    def wire_bytes(self, elements: int, dtype: torch.dtype) -> int:
        """Estimate the size of an encoding, by which chunks are shared out among reducers.

        Args:
            elements: The number of values.
            dtype: Their dtype, as `encode` gets them.

        Returns:
            A number of bytes. It need not be exact, but must be the same on all peers. The default
            is the size without compression.
        """
        return elements * dtype.itemsize

    def __repr__(self) -> str:
        return f"<codec {self.name}>"


def expect_length(payload: memoryview, nbytes: int) -> None:
    if len(payload) != nbytes:
        raise ValueError(f"a chunk of {len(payload)} bytes instead of {nbytes}")


class Raw(Codec):
    """No compression: the values' own bytes."""

    name = "none"
    lossless = True

    def encode(self, values: Tensor) -> memoryview:
        return bytes_of(values)

    def decode(self, payload: memoryview, out: Tensor) -> None:
        expect_length(payload, out.nbytes)
        bytes_of(out)[:] = payload


class Lz4(Codec):
    """An lz4 block if that saves a tenth, else the raw bytes. The length tells which."""

    name = "lz4"
    lossless = True

    _PROBES = 16
    _PROBE_BYTES = 512
    _WORTH = 0.9

    def encode(self, values: Tensor) -> bytes | memoryview:
        raw = bytes_of(values)
        step = len(raw) // self._PROBES
        if step > 2 * self._PROBE_BYTES:  # try a sample first, as dense floats never shrink
            starts = range(0, self._PROBES * step, step)
            if self._shrink(b"".join(raw[at : at + self._PROBE_BYTES] for at in starts)) is None:
                return raw
        return self._shrink(raw) or raw

    def _shrink(self, raw: bytes | memoryview) -> bytes | None:
        packed: bytes = lz4.block.compress(raw, store_size=False)
        return packed if len(packed) < self._WORTH * len(raw) else None

    def decode(self, payload: memoryview, out: Tensor) -> None:
        if len(payload) < out.nbytes:
            try:
                payload = memoryview(lz4.block.decompress(payload, uncompressed_size=out.nbytes))
            except lz4.block.LZ4BlockError:
                raise ValueError("a chunk that is not valid lz4") from None
        RAW.decode(payload, out)


class BFloat16(Codec):
    """float32 rounded to its upper half."""

    name = "bf16"

    def wire_bytes(self, elements: int, dtype: torch.dtype) -> int:
        return 2 * elements

    def encode(self, values: Tensor) -> memoryview:
        largest = torch.finfo(torch.bfloat16).max
        # The largest float32 values round up to infinity.
        return bytes_of(values.to(torch.bfloat16).clamp_(-largest, largest))

    def decode(self, payload: memoryview, out: Tensor) -> None:
        expect_length(payload, 2 * len(out))
        out.copy_(tensor_over(payload, torch.bfloat16))


def _peaks(blocks: Tensor) -> np.ndarray[Any, Any]:
    """The largest magnitude in each row."""
    peaks: np.ndarray[Any, Any] = np.maximum(blocks.amax(1).numpy(), -blocks.amin(1).numpy())
    return peaks


def _column(array: np.ndarray[Any, Any]) -> Tensor:
    return torch.from_numpy(array[:, None])


class Float16(Codec):
    """float16 values, then a power of two for each block that brings it into float16's range.

    Decoding is exact, and yields no denormals, which some machines flush to zero.
    """

    name = "fp16"
    block = _BLOCK

    @staticmethod
    def _exponent_type(dtype: torch.dtype) -> np.dtype[Any]:
        return np.dtype(np.int8 if dtype.itemsize == 4 else np.int16)

    def wire_bytes(self, elements: int, dtype: torch.dtype) -> int:
        return 2 * elements + elements // _BLOCK * self._exponent_type(dtype).itemsize

    def encode(self, values: Tensor) -> memoryview:
        blocks = values.view(-1, _BLOCK)
        peaks = _peaks(blocks)
        info = np.finfo(peaks.dtype)
        # Peaks land in [2**14, 2**15); float16's smallest step is 2**-24.
        exponents = np.maximum(np.frexp(peaks)[1] - 15, info.minexp + 24)
        scaled = blocks * _column(np.ldexp(np.ones_like(peaks), -exponents))
        top = exponents == info.maxexp - 15
        if top.any():  # rounding up to 2**15 would decode to infinity
            rows = torch.from_numpy(top)
            scaled[rows] = scaled[rows].clamp_(-32752, 32752)
        payload = np.empty(self.wire_bytes(len(values), values.dtype), np.uint8)
        halves = torch.frombuffer(payload, dtype=torch.float16, count=len(values))
        halves.copy_(scaled.view(-1))
        payload[halves.nbytes :].view(self._exponent_type(values.dtype))[:] = exponents
        return payload.data

    def decode(self, payload: memoryview, out: Tensor) -> None:
        expect_length(payload, self.wire_bytes(len(out), out.dtype))
        exponents = np.frombuffer(payload[2 * len(out) :], self._exponent_type(out.dtype))
        info = np.finfo(f"f{out.itemsize}")
        if exponents.min() < info.minexp + 24 or exponents.max() > info.maxexp - 15:
            raise ValueError("a chunk with an impossible exponent")
        out.copy_(tensor_over(payload[: 2 * len(out)], torch.float16))
        out.view(-1, _BLOCK).mul_(_column(np.ldexp(info.dtype.type(1), exponents)))


class _Integers(Codec):
    """A scale for each block, then each value as the nearest multiple of its scale.

    Decoding is one IEEE multiplication, and yields no denormals.
    """

    block = _BLOCK
    bits: int

    @abstractmethod
    def _pack(self, levels: Tensor, out: Tensor) -> None:
        """Write whole numbers, given as floats, into int8 `out`."""

    @abstractmethod
    def _unpack(self, packed: Tensor, out: Tensor) -> None:
        """The inverse of _pack."""

    def wire_bytes(self, elements: int, dtype: torch.dtype) -> int:
        return elements * self.bits // 8 + elements // _BLOCK * dtype.itemsize

    def encode(self, values: Tensor) -> memoryview:
        blocks = values.view(-1, _BLOCK)
        peaks = _peaks(blocks)
        info, top = np.finfo(peaks.dtype), 2 ** (self.bits - 1) - 1
        # At most this, so that top * scale cannot round up to infinity.
        largest = math.nextafter(float(info.max) / top * (1 - float(info.eps)), 0)
        scales = np.clip(peaks / top, info.tiny, largest)
        payload = np.empty(self.wire_bytes(len(values), values.dtype), np.uint8)
        payload[: scales.nbytes] = scales.view(np.uint8)
        packed = torch.frombuffer(payload, dtype=torch.int8, offset=scales.nbytes)
        self._pack((blocks / _column(scales)).round_().view(-1), packed)
        return payload.data

    def decode(self, payload: memoryview, out: Tensor) -> None:
        expect_length(payload, self.wire_bytes(len(out), out.dtype))
        split = len(out) // _BLOCK * out.itemsize
        self._unpack(tensor_over(payload[split:], torch.int8), out)
        out.view(-1, _BLOCK).mul_(tensor_over(payload[:split], out.dtype).view(-1, 1))


class Int8(_Integers):
    """One byte for each value."""

    name = "int8"
    bits = 8

    def _pack(self, levels: Tensor, out: Tensor) -> None:
        out.copy_(levels)

    def _unpack(self, packed: Tensor, out: Tensor) -> None:
        out.copy_(packed)


class Int4(_Integers):
    """Two values in a byte, as 16 * high + low, from the second and first half of the chunk."""

    name = "int4"
    bits = 4

    def _pack(self, levels: Tensor, out: Tensor) -> None:
        low, high = levels.view(2, -1)
        out.copy_(low.add_(high, alpha=16))

    def _unpack(self, packed: Tensor, out: Tensor) -> None:
        both = packed.numpy()
        levels = np.empty((2, len(both)), np.int8)
        np.right_shift(both + np.int8(8), 4, out=levels[1])
        np.subtract(both, levels[1] * np.int8(16), out=levels[0])
        out.copy_(torch.from_numpy(levels).view(-1))


class Int2(Codec):
    """Two magnitudes for each block, then four values in a byte, one from each quarter."""

    name = "int2"
    block = _BLOCK

    def wire_bytes(self, elements: int, dtype: torch.dtype) -> int:
        return elements // 4 + elements // _BLOCK * 4

    def encode(self, values: Tensor) -> memoryview:
        codes, magnitudes = two_bit.quantize(values.numpy().reshape(-1, _BLOCK))
        a, b, c, d = codes.reshape(4, -1)
        return np.concatenate(
            [magnitudes.view(np.uint8).ravel(), a | b << 2 | c << 4 | d << 6]
        ).data

    def decode(self, payload: memoryview, out: Tensor) -> None:
        expect_length(payload, self.wire_bytes(len(out), out.dtype))
        split = len(out) // _BLOCK * 4
        table = two_bit.levels(np.frombuffer(payload[:split], np.uint16).reshape(-1, 2))
        codes = np.frombuffer(payload[split:], np.uint8) >> np.array([[0], [2], [4], [6]], np.uint8)
        out.numpy()[:] = two_bit.look_up(table, (codes & np.uint8(3)).reshape(-1, _BLOCK)).ravel()


RAW = Raw()
BUILT_IN: dict[str, Codec] = {
    codec.name: codec for codec in (RAW, Lz4(), Float16(), BFloat16(), Int8(), Int4(), Int2())
}
