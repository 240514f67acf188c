"""What surrounds every exchange of tensors between ranks."""

import contextlib
from collections.abc import Iterator

import torch

from llmctl.recipes.errors import LlmctlError
from llmctl.runtime.host.team import CollectiveError


@contextlib.contextmanager
def collective() -> Iterator[None]:
    try:
        yield
    except (LlmctlError, torch.OutOfMemoryError):
        raise
    except RuntimeError as error:
        raise CollectiveError(f"the ranks could not exchange tensors: {error}") from error
