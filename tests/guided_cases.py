"""Schemas, and a tiny model whose tokens span several characters, as those of real models do."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.tiny_models import CHAT_TEMPLATE, save_tiny_model

VOCAB = 420
"""No multiple of a mask's 32 bits, and more than the tokenizer has."""


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SHORT = {"type": "string", "maxLength": 6}
PERSON = closed(name=SHORT, age={"type": "integer", "minimum": 0, "maximum": 120})
SCHEMAS = [
    PERSON,
    {"type": "object"},
    {"type": "string", "minLength": 2},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "number", "exclusiveMinimum": -1.5, "maximum": 2.25},
    {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 9999},
    {"enum": ["rouge", "日本語", 'a "quoted"\nline', None, 3, {"a": [1]}]},
    {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [{"const": "x"}, SHORT], "items": False, "minItems": 2},
    {"type": "array", "items": PERSON, "maxItems": 2},
    {"anyOf": [closed(kind={"const": "a"}, n={"type": "null"}), closed(kind={"const": "b"}, s=SHORT)]},
    {"oneOf": [SHORT, {"type": "boolean"}]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 20}]},
    {"type": ["null", "string"], "maxLength": 3},
    {**closed(é=SHORT, b={"type": "boolean"}, c={"type": "null"}), "required": ["b"]},
    {"type": "object", "patternProperties": {"^x[0-9]$": {"type": "null"}}, "additionalProperties": False},
    {"type": "object", "additionalProperties": {"type": "boolean"}, "maxProperties": 2},
    closed(day={"type": "string", "format": "date"}, host={"type": "string", "format": "ipv4"}),
    {"$defs": {"node": closed(next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})}}
    | {"$ref": "#/$defs/node"},
    {},
]


def merging_tokenizer(special=(), plain=(), chat_template=CHAT_TEMPLATE):
    """Token 0 ends a turn. The `plain` added tokens show in the text, as Qwen's `<think>` does."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|end|>", "<|user|>", "<|assistant|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([json.dumps(each, ensure_ascii=False) for each in SCHEMAS], trainer)
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(plain))
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=chat_template
    )


def save_guided_model(folder, tokenizer=None):
    save_tiny_model(folder, vocab_size=VOCAB, eos_token_id=0)
    (tokenizer or merging_tokenizer()).save_pretrained(folder)
    return folder


def closing_bias(tokenizer, amount=3.0):
    """Makes a random model end its strings, lists and outputs soon."""
    texts = ((token, tokenizer.decode([token])) for token in range(400))
    return {0: 2 * amount} | {token: amount for token, text in texts if text[-1:] in ('"', "}", "]")}
