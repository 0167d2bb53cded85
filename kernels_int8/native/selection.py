"""Chooses the instruction set that the kernels run on."""

from kernels_int8.definitions.engine import Engine


def backend() -> str:
    return "numpy"


def open_engine(name: str | None, threads: int | None) -> Engine:
    return Engine()
