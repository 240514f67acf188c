"""The exported `SamplingParams`: it also takes the other tools' names, and can be changed as theirs can."""

import dataclasses
import functools
import logging
from typing import TYPE_CHECKING, Any

from llmctl.api.compat.rules import LackingError, Rule, Values, each, note, only, summary, to
from llmctl.recipes.errors import InputError
from llmctl.runtime.scheduler import params

logger = logging.getLogger(__name__)


def _beams(on: Any, beside: Values) -> Values:
    return {"beam_width": beside.get("best_of") or beside.get("n") or 1} if on else {}


def _diversity(rate: Any, beside: Values) -> str:
    if rate and (beside.get("use_beam_search") or beside.get("beam_width", 1) != 1):
        raise LackingError("llmctl ranks beams by their likelihood alone")
    return "it is for diverse beams"


def _bias(biases: Any) -> dict[int, float]:
    try:
        return {token: min(bias, params.MAX_LOGIT_BIAS) for token, bias in enumerate(biases.tolist()) if bias}
    except (AttributeError, TypeError):
        raise LackingError("it takes an array with a number for each token") from None


NO_PYTHON = "llmctl runs no Python on logits; see logit_bias, bad_words and guided_decoding"
KEYS: dict[str, Rule] = {
    "max_new_tokens": to("max_tokens"),
    "min_length": to("min_tokens"),
    "random_seed": to("seed"),
    "num_return_sequences": to("n"),
    "bad": to("bad_words"),
    "embedding_bias": to("logit_bias", _bias),
    "return_log_probs": Rule(lambda on, beside: {"logprobs": True} if on else {}, False),
    "structured_outputs": to("guided_decoding"),
    "use_beam_search": Rule(_beams, False),
    "beam_search_diversity_rate": Rule(_diversity),
    "early_stopping": note("a search ends once its best running beam scores below the finished ones"),
    "pad_id": note("nothing is padded"),
    "lookahead_config": note("the LLM's speculative_config holds for every request"),
    "spaces_between_special_tokens": note("the tokenizer's own decoder joins the tokens"),
    "exclude_input_from_output": only(True, lacking="an output never repeats its prompt"),
    "return_encoder_output": only(False, lacking="llmctl runs no models that have an encoder"),
    "return_perf_metrics": note("each output has its token_times", False),
    **each(
        "return_context_logits return_generation_logits",
        only(False, lacking="llmctl returns no logits; see prompt_logprobs and top_logprobs"),
    ),
    **each(
        "logits_processor logits_processors apply_batched_logits_processor",
        only(False, [], lacking=NO_PYTHON),
    ),
    "allowed_token_ids": only(lacking="llmctl has bad_token_ids, and guided_decoding's choice"),
    "no_repeat_ngram_size": only(0, lacking="llmctl has only penalties against repetition"),
    **each("top_p_min top_p_decay top_p_reset_ids", only(lacking="llmctl's top_p does not decay")),
    "beam_width_array": only(lacking="llmctl's searches keep one width"),
}
_NEVER_NONE = {field.name for field in dataclasses.fields(params.SamplingParams) if field.default is not None}


def _translated(given: Values) -> dict[str, Any]:
    unset = _NEVER_NONE - {"max_tokens"}
    ours = {
        name: value
        for name, value in given.items()
        if name not in KEYS and (value is not None or name not in unset)
    }
    notes = {}
    for name in [name for name in given if name in KEYS and given[name] is not None]:
        try:
            meaning = KEYS[name].apply(given[name], given)
        except LackingError as lacking:
            raise InputError(f"{name} can't be {given[name]!r:.60}: {lacking}") from None
        if isinstance(meaning, str):
            notes[name] = meaning
        elif both := [key for key in meaning if ours.get(key) not in (None, meaning[key])]:
            raise InputError(f"{name} and {both[0]} disagree; give only one")
        else:
            ours |= meaning
    if given.get("use_beam_search") and ours["beam_width"] != 1:
        ours.pop("best_of", None)
        sampling = [name for name in ("temperature", "top_k", "top_p") if ours.pop(name, None)]
        notes |= dict.fromkeys(sampling, "a beam search does not sample")
    if notes:
        _warn_once(summary(notes))
    return ours


@functools.cache
def _warn_once(notes: str) -> None:
    logger.warning("These sampling parameters have no effect: %s", notes)


class SamplingParams(params.SamplingParams):
    """How one request is continued. Greedy, unless `temperature`, `top_k` or `top_p` asks for sampling.

    A field is checked again when it is assigned. That changes no request that has been submitted.
    """

    __slots__ = ("_given",)  # Not in `vars`, from which programs make other SamplingParams.

    if not TYPE_CHECKING:  # Editors go on seeing the fields.

        @functools.wraps(params.SamplingParams.__init__)
        def __init__(self, **given: Any) -> None:
            super().__init__(**_translated(given))
            object.__setattr__(self, "_given", given)

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "_given":  # As `copy` and `pickle` restore it.
                object.__setattr__(self, name, value)
            else:
                changed = SamplingParams(**self._given | {name: value})
                self.__dict__.update(vars(changed))
                self._given = changed._given

        def __getattr__(self, name: str) -> Any:
            if name not in KEYS:
                raise AttributeError(f"SamplingParams has no {name!r}")
            return self._given.get(name, KEYS[name].default)
