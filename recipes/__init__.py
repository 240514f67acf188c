"""The recipe schema, its loader and the shipped recipes.

The exports in __init__.pyi are imported on first use, so that importing the errors does not import pydantic.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
