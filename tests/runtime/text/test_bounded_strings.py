"""The shortcut in a bounded string must give the masks that llguidance does."""

from array import array

import numpy as np
import pytest

from llmctl import GuidedDecodingParams
from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.text.bounded_strings import TokenLengths
from llmctl.runtime.text.grammar_trial import Vocabulary, start_matcher
from llmctl.runtime.text.guided import serialize
from tests.guided_cases import PERSON, SHORT, VOCAB, closed, merging_tokenizer

WORDS = cdiv(VOCAB, 32)


@pytest.fixture(scope="module")
def vocabularies():
    tokenizer = merging_tokenizer(
        plain=["<think>", "日本語", 'é"}', "\\u00", 'a\\"b', 'ab","c']
    ).backend_tokenizer
    whole = Vocabulary(tokenizer.to_str(), VOCAB, [0]).load()
    return whole, TokenLengths(whole)


def grammar_of(schema, **options):
    return serialize([GuidedDecodingParams(json=schema, **options).part()])


def mask_of(matcher):
    return np.frombuffer(matcher.compute_bitmask(), np.int32)[:WORDS]


@pytest.mark.parametrize(
    "schema",
    [
        PERSON,
        {"type": "string", "minLength": 9, "maxLength": 40},
        {"type": "array", "items": {"anyOf": [SHORT, {"type": "integer"}]}, "minItems": 4},
        closed(free={"type": "string"}, short=SHORT),
        {"type": "array", "prefixItems": [SHORT, {"type": "string", "maxLength": 290}], "minItems": 2},
        closed(
            kind={"enum": ["properties", "é"]}, format={"anyOf": [SHORT, {"type": "null"}]}, pattern=SHORT
        ),
        {"type": "object", "properties": {"type": SHORT}, "additionalProperties": SHORT},
    ],
)
def test_the_masks_are_those_of_llguidance(vocabularies, schema):
    (whole, lengths), grammar, rng, taken = vocabularies, grammar_of(schema), np.random.default_rng(0), 0
    for _ in range(20):
        matcher, tokens = start_matcher(whole, grammar), array("i", [5])
        shortcut, found = lengths.shortcut(grammar).copy(len(tokens)), np.empty(WORDS, np.int32)
        while len(tokens) < 200 and not matcher.is_stopped():
            expected = mask_of(matcher)
            if rng.random() < 0.1:
                pass  # As for an accepted draft.
            elif shortcut.fill(matcher, tokens, found):
                assert found.tolist() == expected.tolist()
                taken += 1
            else:
                shortcut.learn(expected)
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
        grammar_of({"anyOf": [closed(a=SHORT, b=SHORT), closed(a={"type": "string", "maxLength": 11})]}),
        grammar_of(closed(a=SHORT, b={"const": "~"})),
        grammar_of(PERSON, whitespace_pattern="[^a-z]"),
        serialize([GuidedDecodingParams(grammar='start: "maxLength" /.{3}/').part()]),
    ],
)
def test_there_is_none_where_more_than_its_length_may_decide_on_a_token(vocabularies, grammar):
    assert vocabularies[1].shortcut(grammar) is None
