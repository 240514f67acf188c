"""Pausing Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def no_collection() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def importing() -> Iterator[None]:
    """What large imports make lasts, and the collector would walk it many times over."""
    with no_collection():
        yield
        if not gc.get_freeze_count():  # This moves it to the oldest generation.
            gc.freeze()
            gc.unfreeze()
