"""The errors that llmctl reports without a traceback. Each names the thing, the cause and the remedy."""


class LlmctlError(Exception):
    """The work failed."""

    exit_status = 1
    shown = False
    """Whether it has been printed already."""


class InputError(LlmctlError, ValueError):
    """A recipe, an argument, a file or a request is wrong."""

    exit_status = 2


class GateError(LlmctlError):
    """A measurement did not meet a limit that the user set."""

    exit_status = 3
