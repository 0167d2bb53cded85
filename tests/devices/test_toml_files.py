import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import pytest

from quant.errors import InputError
from quant.toml_files import build, read_toml


@dataclass(frozen=True)
class Inner:
    size: int
    gain: float = 1.0

    def __post_init__(self):
        if self.size < 0:
            raise ValueError("size cannot be negative")


@dataclass(frozen=True)
class Outer:
    method: Literal["mse", "minmax"] | None = None
    strict: bool = False
    inner: Inner | None = None
    layers: tuple[Inner, ...] = ()
    ranges: Mapping[str, tuple[float, int]] = field(default_factory=dict)
    limit: float | Literal["auto"] = "auto"


def test_every_kind_of_field_is_built():
    table = {
        "method": "mse",
        "inner": {"size": 2, "gain": 3},
        "layers": [{"size": 1}],
        "ranges": {"Tanh": [1, 0]},
        "limit": 2,
    }
    built = build(Outer, table, "a.toml")
    assert built == Outer("mse", False, Inner(2, 3.0), (Inner(1),), {"Tanh": (1.0, 0)}, 2.0)
    assert type(built.inner.gain) is float
    assert build(Outer, {"limit": "auto"}, "a.toml") == Outer()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"metod": "mse"}, "unknown key 'metod'; did you mean 'method'?"),
        ({"STRICT": True}, "unknown key 'STRICT'; did you mean 'strict'?"),
        ({"inner": {"size": 1, "zzz": 2}}, "unknown key 'inner.zzz'; choose from size, gain"),
        ({"inner": {}}, "the key 'inner.size' is missing"),
        ({"inner": {"size": True}}, "inner.size must be a whole number, not True"),
        ({"inner": {"size": 1, "gain": float("nan")}}, "inner.gain must be a finite number, not nan"),
        ({"inner": {"size": 1, "gain": 10**400}}, "inner.gain must be a finite number"),
        ({"inner": {"size": -1}}, "in [inner], size cannot be negative"),
        ({"inner": 3}, "inner must be a table, not 3"),
        ({"method": "kl"}, "method must be one of 'mse', 'minmax', not 'kl'"),
        ({"strict": "yes"}, "strict must be true or false, not 'yes'"),
        ({"layers": "all"}, "layers must be a list in square brackets"),
        ({"layers": [{"size": 1}, {"size": 1.5}]}, "layers[1].size must be a whole number"),
        ({"ranges": {"Tanh": [1.0]}}, "ranges.Tanh must be a list of 2 values"),
    ],
)
def test_a_fault_names_the_file_and_the_key(table, message):
    with pytest.raises(InputError, match=re.escape(f"a.toml: {message}")):
        build(Outer, table, "a.toml")


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "a.toml"
    path.write_bytes(b'\xef\xbb\xbfformat_version = 1\r\n\r\nmethod = "mse"\r\n')
    assert read_toml(path) == {"method": "mse"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"format_version = 2", "format_version 2, and this release reads 1; upgrade"),
        (b'format_version = "1"', "must be the number 1, not '1'"),
        ("a = 1".encode("utf-16"), "save it as UTF-8"),
        (b"My profile\na = 1", "not valid TOML.*line 1"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (None, "cannot be read: No such file"),
    ],
    ids=["newer", "quoted-version", "utf-16", "title-row", "nested", "missing"],
)
def test_an_unreadable_file_names_the_cause(tmp_path, content, message):
    path = tmp_path / "a.toml"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=f"a.toml: .*{message}"):
        read_toml(path)
