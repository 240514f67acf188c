import pydantic
import pytest

from llmctl import GuidedDecodingParams, InputError, SamplingParams
from llmctl.runtime.text.guided import MAX_GRAMMAR_CHARACTERS


class City(pydantic.BaseModel):
    name: str


def test_a_schema_may_come_in_any_of_the_forms_that_other_engines_take():
    schema = City.model_json_schema()
    forms = [schema, City, City(name="Lima"), pydantic.TypeAdapter(dict).dump_json(schema).decode()]
    assert [GuidedDecodingParams(json=form, json_object=False).json for form in forms] == [schema] * 4
    assert SamplingParams(guided_decoding={"json": schema}).guided_decoding == GuidedDecodingParams(schema)


def test_it_keeps_copies():
    schema, choice = {"enum": [1]}, ["a"]
    first, second = GuidedDecodingParams(json=schema), GuidedDecodingParams(choice=choice)
    schema["enum"].clear()
    choice.clear()
    assert (first.json, second.choice) == ({"enum": [1]}, ["a"])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "exactly one of .*, not none"),
        ({"json": {}, "regex": "a"}, "not json and regex"),
        ({"schema": {}}, "a mapping of its fields"),
        ("a+", "a mapping of its fields"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": "[" * 100_000}, "not valid JSON"),
        ({"json": '{"const": ' + "9" * 5000 + "}"}, "not valid JSON"),
        ({"json": "[]"}, "must be an object"),
        ({"json": {"const": {1}}}, "can't be written as JSON"),
        ({"json": '{"const": NaN}'}, "can't be written as JSON"),
        ({"regex": "\ud800"}, "UTF-8"),
        ({"regex": 3}, "regex must be a string"),
        ({"choice": "ab"}, "a list of strings"),
        ({"choice": []}, "a list of strings"),
        ({"choice": ["a", 1]}, "a list of strings"),
        ({"json_object": "yes"}, "True or False"),
        ({"regex": "a", "disable_any_whitespace": True}, "are for JSON"),
        ({"json": {}, "disable_any_whitespace": True, "whitespace_pattern": " "}, "not both"),
        ({"grammar": "a" * (MAX_GRAMMAR_CHARACTERS + 1)}, "262,144 characters, the limit"),
        ({"json": {"enum": list(range(100_000))}}, "262,144 characters, the limit"),
    ],
)
def test_a_wrong_form_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        SamplingParams(guided_decoding=given)
