"""Quantize, build, run and benchmark fast inference engines for Hugging Face language models.

__init__.pyi lists the exports. Each is imported on first use, so that `llmctl --help` stays quick.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
