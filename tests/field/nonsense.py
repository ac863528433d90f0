"""Messages that no honest peer sends: raw junk, damaged ones, and well-formed nonsense."""

import random

from msgspec import inspect

from zswarm.wire.codec import MESSAGES, encode

_NUMBERS = (0, 1, 2, 3, 255, 2**14, 2**31, 2**62)
_AMOUNTS = (0.0, 1e-300, 0.5, 1.0, 600.0, 1e9, 1e300)


class Nonsense:
    """Text comes from `words` alone, so no message names an address that could be dialled."""

    def __init__(self, seed, words):
        self.words = words
        self._rng = random.Random(seed)
        self._types = inspect.multi_type_info(MESSAGES)

    def frames(self):
        """A header and a payload."""
        rng = self._rng
        payload = rng.choice([None, None, b"", rng.randbytes(rng.choice([1, 64, 4000]))])
        kind = rng.random()
        if kind < 0.25:
            return b"\x93" + rng.randbytes(rng.randrange(60)), payload
        header = encode(self._make(rng.choice(self._types)))
        return header[: rng.randrange(len(header))] if kind < 0.35 else header, payload

    def _make(self, kind):
        rng = self._rng
        match kind:
            case inspect.StructType():
                return kind.cls(**{field.name: self._make(field.type) for field in kind.fields})
            case inspect.UnionType():
                return self._make(rng.choice(kind.types))
            case inspect.VarTupleType() | inspect.ListType():
                return [self._make(kind.item_type) for _ in range(rng.choice([0, 1, 1, 2, 3]))]
            case inspect.TupleType():
                return [self._make(item) for item in kind.item_types]
            case inspect.IntType() | inspect.FloatType():
                low, high = kind.ge or 0, kind.le or (kind.lt or 2**63) - 1
                choices = _NUMBERS if isinstance(kind, inspect.IntType) else _AMOUNTS
                return rng.choice([n for n in choices if low <= n <= high] or [low])
            case inspect.StrType():
                return rng.choice(self.words)
            case inspect.BytesType():
                return rng.randbytes(rng.choice([kind.min_length or 0, 16, 32]))
            case inspect.BoolType():
                return rng.random() < 0.5
            case inspect.LiteralType():
                return rng.choice(kind.values)
            case inspect.EnumType():
                return rng.choice(list(kind.cls))
            case inspect.NoneType():
                return None
        raise NotImplementedError(kind)
