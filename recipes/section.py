"""The base of every part of a recipe."""

from collections.abc import Mapping
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator


class Section(BaseModel):
    """A closed set of typed keys: an unknown key is an error, at construction and on assignment."""

    model_config = ConfigDict(
        extra="forbid", validate_assignment=True, use_attribute_docstrings=True, allow_inf_nan=False
    )

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls.model_validate(dict(values))

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def given(self) -> dict[str, Any]:
        """The keys that were set, as opposed to left at their defaults."""
        return {
            name: value
            for name, field in type(self).model_fields.items()
            if (value := getattr(self, name)) != field.get_default(call_default_factory=True)
            or name in self.model_fields_set
            or alternatives(field.annotation) == [value]  # Fixed by its class, as a `decoding_type` is.
        }

    def changed(self, notes: Mapping[str, str]) -> dict[str, str]:
        """The notes on those keys that do not have their default value."""
        fields = type(self).model_fields
        return {key: note for key, note in notes.items() if getattr(self, key) != fields[key].default}

    @field_validator("*", mode="before")
    @classmethod
    def _as_people_write_it(cls, value: Any, info: ValidationInfo) -> Any:
        return _normalize(value, cls.model_fields[str(info.field_name)].annotation)


def alternatives(annotation: Any) -> list[Any]:
    """The types and the literal values that a key may have."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return alternatives(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return [one for part in get_args(annotation) for one in alternatives(part)]
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return [member.value for member in annotation]
    return list(get_args(annotation)) if origin is Literal else [annotation]


def section_in(annotation: Any) -> type[Section] | None:
    """The section that a key holds, alone or in a list, if it holds one."""
    kinds = [get_args(kind)[0] if get_origin(kind) is list else kind for kind in alternatives(annotation)]
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)


def _normalize(value: Any, annotation: Any) -> Any:
    """Ignore a choice's letter case, read an empty section as its defaults, and keep true from being 1."""
    allowed = alternatives(annotation)
    if isinstance(value, str):
        word = value.strip().lower()
        for choice in allowed:
            if isinstance(choice, str | int) and str(choice).lower() == word:
                return choice
        if word == "none" and NoneType in allowed and str not in allowed:
            return None
    elif isinstance(value, bool) and bool not in allowed and Any not in allowed:
        raise ValueError(f"can't be {str(value).lower()}, since it is not a switch")
    elif isinstance(value, int) and value.bit_length() > 64:
        raise ValueError("is too large; an integer may have at most 64 bits")
    elif value is None and NoneType not in allowed:
        if get_origin(annotation) is list:
            return []
        return {} if section_in(annotation) else "none" if "none" in allowed else None
    elif isinstance(value, list):
        for kind in allowed:
            if get_origin(kind) is list:
                return [_normalize(item, get_args(kind)[0]) for item in value]
    return value
