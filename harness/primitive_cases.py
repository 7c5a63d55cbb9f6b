"""Inputs and attributes for every primitive, shared by the tests that walk the table."""

import ml_dtypes
import numpy as np

_RNG = np.random.default_rng(0)


def _floats(*shape, low=-1.0):
    return _RNG.uniform(low, 0.95, shape)


def _ints(*shape):
    return _RNG.integers(-9, 9, shape)


_ANY, _POSITIVE = _floats(3, 4, 5), _floats(3, 4, 5, low=0.2)
_UNARY = "negative absolute sign rint exp tanh sin cos arccos isfinite zeros_like stop_gradient"
_BINARY = (
    "add subtract multiply divide floor_divide remainder power maximum minimum "
    "equal not_equal less less_equal greater greater_equal"
)
_BOX = {"start": (2, 0, 4), "step": (-1, 2, -3)}

CASES = [
    *((name, [_ANY], {}) for name in _UNARY.split()),
    *((name, [_POSITIVE], {}) for name in ("sqrt", "log")),
    *((name, [_floats(3, 1, 5, low=0.2), _floats(4, 1, low=0.2)], {}) for name in _BINARY.split()),
    *((f"bitwise_{name}", [_ints(3, 4), _ints(4)], {}) for name in ("and", "or", "xor")),
    ("invert", [_ints(3, 4)], {}),
    ("power", [_ANY, np.array(2.0)], {}),
    ("where", [_ANY > 0, _floats(4, 5), _floats(3, 1, 1)], {}),
    ("cast", [_ANY], {"dtype": "float32"}),
    ("cast", [_ANY * 100], {"dtype": "int16"}),
    ("cast", [(_ANY * 1000).astype("f4")], {"dtype": ml_dtypes.float8_e4m3fn}),
    ("identity", [_ANY], {"label": "kept"}),
    ("slice", [_ANY], {**_BOX, "shape": (3, 2, 2)}),
    ("scatter", [_floats(3, 2, 2)], {**_BOX, "shape": (3, 4, 5)}),
    *(("reshape", [_ANY], {"shape": to}) for to in [(60,), (12, 1, 5), (3, 2, 10), (1, 6, 10, 1)]),
    ("reshape", [_floats(2, 3, 1, 2, 2)], {"shape": (3, 2, 4)}),
    ("transpose", [_ANY], {"axes": (2, 0, 1)}),
    ("broadcast_to", [_floats(4, 1)], {"shape": (3, 4, 5)}),
    ("concatenate", [_floats(2, 3), _floats(2, 0), _floats(2, 4), _floats(2, 1)], {"axis": 1}),
    *((name, [_ANY], {"axis": axis}) for name in ("sum", "max", "min") for axis in (0, 2)),
    ("matmul", [_floats(2, 1, 3, 4), _floats(3, 4, 5)], {}),
]
"""(name, arrays, attributes). The primitives that only the engine makes are left out."""
