"""The shortcut near a string's bound must give the masks that llguidance does with the whole vocabulary."""

from array import array

import numpy as np
import pytest

from llmctl import GuidedDecodingParams
from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.text.bounded_strings import ShortVocabulary
from llmctl.runtime.text.grammar_trial import Vocabulary, start_matcher
from llmctl.runtime.text.guided import serialize
from tests.guided_cases import PERSON, SHORT, VOCAB, closed, merging_tokenizer

WORDS = cdiv(VOCAB, 32)


@pytest.fixture(scope="module")
def vocabularies():
    tokenizer = merging_tokenizer(plain=["<think>", "日本語", 'é"}', "\\u00"]).backend_tokenizer
    whole = Vocabulary(tokenizer.to_str(), VOCAB, [0]).load()
    return whole, ShortVocabulary(whole)


def grammar_of(schema, **options):
    return serialize([GuidedDecodingParams(json=schema, **options).part()])


def mask_of(matcher):
    return np.frombuffer(matcher.compute_bitmask(), np.int32)[:WORDS]


@pytest.mark.parametrize(
    "schema",
    [
        PERSON,
        {"type": "string", "minLength": 33, "maxLength": 40},
        {"type": "array", "items": {"anyOf": [SHORT, {"type": "string", "maxLength": 11}]}, "minItems": 4},
        closed(
            kind={"enum": ["properties", "é"]}, format={"anyOf": [SHORT, {"type": "null"}]}, pattern=SHORT
        ),
        {"type": "object", "properties": {"type": SHORT}, "additionalProperties": SHORT},
    ],
)
def test_the_masks_are_those_of_the_whole_vocabulary(vocabularies, schema):
    (whole, short), grammar, rng, taken = vocabularies, grammar_of(schema), np.random.default_rng(0), 0
    for _ in range(20):
        matcher, tokens = start_matcher(whole, grammar), array("i", [5])
        shortcut = short.shortcut(grammar).copy(len(tokens))
        while len(tokens) < 80 and not matcher.is_stopped():
            expected = mask_of(matcher)
            if (plain := shortcut.plain_mask(matcher, tokens)) is not None:
                assert (mask_of(shortcut.matcher) | plain).tolist() == expected.tolist()
                taken += 1
            tokens.append(rng.choice(np.unpackbits(expected.view(np.uint8), bitorder="little").nonzero()[0]))
            assert matcher.consume_token(tokens[-1])
    assert taken > 20


@pytest.mark.parametrize(
    "grammar",
    [
        grammar_of({"type": "string"}),
        grammar_of({**SHORT, "pattern": "^[^p]*$"}),
        grammar_of(closed(a=SHORT, b={"type": "string", "format": "email"})),
        grammar_of({"type": "object", "patternProperties": {"^[^p]{3}$": SHORT}}),
        grammar_of({"anyOf": [SHORT, {"const": "properties"}]}),
        grammar_of(closed(a=SHORT, b={"const": "~"})),
        grammar_of(PERSON, whitespace_pattern="[^a-z]"),
        serialize([GuidedDecodingParams(grammar='start: "maxLength" /.{3}/').part()]),
    ],
)
def test_there_is_none_where_more_than_its_length_may_decide_on_a_token(vocabularies, grammar):
    assert vocabularies[1].shortcut(grammar) is None
