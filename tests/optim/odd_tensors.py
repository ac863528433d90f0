"""Buffers of every layout and dtype, and ways to store and compare them."""

import io

import torch


class Tagged(torch.Tensor):
    pass


class Wrapped(torch.Tensor):
    """Keeps its values in another tensor, as quantized weights do."""

    def __new__(cls, inner):
        made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        made.inner = inner
        return made

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        return cls(function(arguments[0].inner, *arguments[1:], **(options or {})))


def inference_tensor(seed):
    with torch.inference_mode():
        return torch.full((3,), seed + 0.5)


def odd_buffers(seed):
    base = torch.arange(12.0).view(3, 4) + seed
    complex_ = torch.complex(base, base + 1)
    unsigned = {
        "unsigned": torch.tensor([2**64 - 1 - seed], dtype=torch.uint64),
        "short": torch.tensor([65535 - seed], dtype=torch.uint16),
    }
    return {
        "transposed": base.clone().t(),
        "strided": base.clone()[:, ::3],
        "single": base.clone()[:1, 1],
        "expanded": base[0].clone().expand(5, 4),
        "expanded_by_some": base[0].clone().expand(3, 4) if seed else base.clone(),
        "windows": base.flatten().clone().unfold(0, 4, 2),
        "conjugate": complex_.clone().conj(),
        "negative": complex_.clone().conj().imag,
        "complex": complex_.to(torch.complex128),
        "scalar": torch.tensor(seed + 0.1),
        "empty": torch.empty(0, 3),
        "flags": base > 5,
        "huge": torch.tensor([2**62 + 1 + seed, -(2**53) - 1]),
        **(unsigned if torch.__version__ >= "2.5" else {}),  # older ones cannot save them
        "float8": base.to(torch.float8_e4m3fn),
        "coarse": base.bfloat16(),
        "non_finite": torch.tensor([torch.nan, torch.inf, -torch.inf, seed]),
        "subclass": base.clone().as_subclass(Tagged),
        "inference": inference_tensor(seed),
        "nothing": None,
    }


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_buffers(model, expected):
    for name, buffer in expected.items():
        ours = getattr(model, name)
        assert type(ours) is type(buffer), name
        if buffer is not None:
            assert (ours.dtype, repr(ours.tolist())) == (buffer.dtype, repr(buffer.tolist())), name
