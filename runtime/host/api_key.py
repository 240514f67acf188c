"""The key that a server asks for, and that `bench --url` sends."""

import os

from llmctl.recipes.errors import InputError

VARIABLE = "LLMCTL_API_KEY"


def find_api_key(given: str | None) -> str | None:
    """The flag's key, else the environment's. An empty one is a mistake that would leave a server open."""
    key = os.environ.get(VARIABLE) if given is None else given
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise InputError(
            f"{VARIABLE if given is None else '--api-key'} is empty, or can't be sent in a header; "
            "use printable ASCII, with no space at either end"
        )
    return key
