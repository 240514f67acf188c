"""Patterns that name modules, as `exclude_modules` lists them."""

import fnmatch
import re
from collections.abc import Callable
from functools import cache

QUANTIZED = ("_proj", "in_proj_qkv", "in_proj_z")
"""How the names of the modules that are usually quantized end. Routers, gates and the head are not."""


@cache
def matcher(patterns: tuple[str, ...]) -> Callable[[str], object]:
    """Whether a module's name fits any of these shell patterns, or lies inside a module that does."""
    choices = (fnmatch.translate(pattern + inside) for pattern in patterns for inside in ("", ".*"))
    return re.compile("|".join(choices) or "(?!)").match
