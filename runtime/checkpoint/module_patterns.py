"""Patterns that name modules, as `exclude_modules` lists them."""

import fnmatch
import re
from collections.abc import Callable
from functools import cache
from itertools import accumulate

QUANTIZED = ("_proj", "in_proj_qkv", "in_proj_z")
"""How the names of the modules that are usually quantized end. Routers, gates and the head are not."""


@cache
def matcher(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    """Whether a module's name fits any of these shell patterns, or lies inside a module that does."""
    names = {pattern for pattern in patterns if not set(pattern) & set("*?[")}  # A config may list thousands.
    wildcards = re.compile("|".join(map(fnmatch.translate, {*patterns} - names)) or "(?!)")

    def matches(module: str) -> bool:
        nested = accumulate(module.split("."), "{}.{}".format)
        return any(name in names or wildcards.match(name) for name in nested)

    return matches
