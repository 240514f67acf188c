"""The token ids of a data set's texts, to calibrate on."""

import contextlib
import logging

from llmctl.recipes.errors import InputError
from llmctl.runtime.data.corpus import records_with_text
from llmctl.runtime.data.layouts import text_of
from llmctl.runtime.data.record import located
from llmctl.runtime.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def dataset_samples(
    dataset: str, tokenizer: Tokenizer | None, count: int, length: int, vocab_size: int
) -> list[list[int]]:
    """The first `count` texts of the train split, or all if there are fewer."""
    if tokenizer is None:
        raise InputError(
            f"the model has no tokenizer to read {dataset} with; add its tokenizer files, "
            "or set quantization.calibration.dataset: self"
        )
    samples, short = [], []
    with contextlib.closing(records_with_text(dataset, "train")) as records:
        for record in records:
            text = text_of(record)
            with located(record.where):
                ids = tokenizer.encode(text, limit=length)
                tokenizer.check_vocabulary(ids, vocab_size)
            if len(ids) > 1:
                samples.append(ids)
            else:
                short.append(record.where)
            if len(samples) == count:
                break
    if samples and short:
        logger.warning("Left out %d texts of fewer than two tokens, the first at %s", len(short), short[0])
    if not samples:
        raise InputError(f"{dataset} holds no text of two tokens or more")
    return samples
