"""The token ids of a data set's texts, to calibrate on."""

import itertools

from llmctl.recipes.errors import InputError
from llmctl.runtime.data.corpus import read_texts
from llmctl.runtime.text.tokenizer import Tokenizer


def dataset_samples(dataset: str, tokenizer: Tokenizer | None, count: int, length: int) -> list[list[int]]:
    """The first `count` texts, or all if there are fewer."""
    if tokenizer is None:
        raise InputError(
            f"the model has no tokenizer to read {dataset} with; add its tokenizer files, "
            "or set quantization.calibration.dataset: self"
        )
    characters = 32 * length  # Spares tokenizing a whole book for its first page.
    encoded = (tokenizer.encode(text[:characters])[:length] for text in read_texts(dataset))
    samples = list(itertools.islice((ids for ids in encoded if len(ids) > 1), count))
    if not samples:
        raise InputError(f"{dataset} holds no text of two tokens or more")
    return samples
