"""Checking the tables of a user's file, with errors that name the key."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from feddg_bench.errors import InputError, unknown


class _UnknownKey(InputError):
    def __init__(self, name: str, valid: list[str]) -> None:
        super().__init__(str(unknown("key", name, valid)))
        self.key = name


class Strict(BaseModel):
    """A table that refuses a key that it doesn't have, and names the nearest."""

    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: object) -> object:
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        if isinstance(values, dict) and (strangers := [key for key in values if key not in keys]):
            raise _UnknownKey(strangers[0], [key for key in keys if key != "source"])
        return values

    @classmethod
    def checked(cls, values: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            problem = first.get("ctx", {}).get("error") or f"{first['msg'].lower()}."
            place = [*first["loc"], problem.key] if isinstance(problem, _UnknownKey) else first["loc"]
            raise InputError(f"at {'.'.join(map(str, place))}: {problem}") from None
