"""The base of the option classes: a section that also holds the other keys of its table."""

import copy
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ModelWrapValidatorHandler,
    PrivateAttr,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from llmctl.api.compat.rules import Table
from llmctl.recipes.loader import plain
from llmctl.recipes.section import Section

if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(BaseModel)


class _StandsForItsSection(ModelMetaclass):
    """Makes `recipe.build`, which is of the recipe's own class, an instance of the exported `BuildConfig`."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return super().__instancecheck__(instance) or type(instance) is vars(cls).get("SECTION")


class Options(Section, metaclass=_StandsForItsSection):
    """Any key that is neither a field nor in `TABLE` is an error, at construction and on assignment."""

    TABLE: ClassVar[Table]
    SECTION: ClassVar[type[Section] | None] = None
    """The recipe's section that this class extends."""

    _other: dict[str, Any] = PrivateAttr(default_factory=dict)
    _derived: dict[str, Any] = PrivateAttr(default_factory=dict)

    if TYPE_CHECKING:

        def __init__(self, **keys: Any) -> None: ...

    @property
    def other_keys(self) -> dict[str, Any]:
        return {name: value for name, value in self._other.items() if value != SimpleNamespace()}

    def given(self) -> dict[str, Any]:
        own = {
            name: value for name, value in super().given().items() if value != self._derived.get(name, ...)
        }
        return own | self.other_keys

    @model_serializer(mode="wrap")
    def _with_other_keys(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return handler(self) | plain(self.other_keys if isinstance(self, Options) else {})

    def _complete(self) -> None:
        """Check the keys together, and `_derive` what follows from them."""

    def _derive(self, **values: Any) -> None:
        """Fill in keys that were not given. They follow the others when those change."""
        for name, value in values.items():
            if not getattr(self, name):
                self.__dict__[name], self._derived[name] = value, copy.deepcopy(value)

    @model_validator(mode="wrap")
    @classmethod
    def _set_other_keys_aside(cls, values: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(values, Section) and cls not in type(values).__mro__:
            values = values.given()
        if not isinstance(values, dict):
            return handler(values)
        listed = {name: value for name, value in values.items() if cls.TABLE.rule_for(name)}
        other = {name: value for name, value in listed.items() if name not in cls.model_fields}
        unset = [
            name for name in listed if name not in other and values[name] is None and cls._needs_value(name)
        ]
        options = handler({name: values[name] for name in values if name not in other and name not in unset})
        options._other = other
        options._complete()
        return options

    @classmethod
    def _needs_value(cls, name: str) -> bool:
        rule = cls.TABLE.rule_for(name)
        return cls.model_fields[name].default is not None and not (isinstance(rule, Table) and rule.if_none)

    def __getattr__(self, name: str) -> Any:
        rule = None if name.startswith("_") else self.TABLE.rule_for(name)
        if rule is None:
            return super().__getattr__(name)  # type: ignore[misc]
        if isinstance(rule, Table) and self.SECTION:  # For `build_config.lora_config.key = value`.
            return self._other.setdefault(name, SimpleNamespace())
        return self._other.get(name, getattr(rule, "default", None))

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            return super().__setattr__(name, value)
        state = self.from_dict(self.given() | {name: value}).__getstate__()
        # The caller may hold one of the other values, and change it later.
        kept = {key: own for key, own in vars(self).items() if key != name and own == state["__dict__"][key]}
        return self.__setstate__({**state, "__dict__": state["__dict__"] | kept})

    def __repr_args__(self) -> list[tuple[str | None, Any]]:
        return [*super().__repr_args__(), *self.other_keys.items()]

    def __eq__(self, other: object) -> bool:
        if type(other) is self.SECTION:
            return vars(self) == vars(other) and not self.other_keys
        return isinstance(other, type(self)) and (vars(self), self.other_keys) == (
            vars(other),
            other.other_keys,
        )
