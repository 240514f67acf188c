"""The base of every part of a recipe."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """A closed set of typed keys: an unknown key is an error, at construction and on assignment."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True, use_attribute_docstrings=True)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls.model_validate(dict(values))

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")
