"""The base of every typed config."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from bundlerec.errors import UserError


def plain_value(value: Any) -> Any:
    """NumPy's and torch's numbers and arrays as Python's own, inside containers too."""
    if isinstance(value, Mapping):
        return {key: plain_value(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain_value(part) for part in value]
    return value.tolist() if hasattr(value, "tolist") else value


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, strict=True)

    @classmethod
    def checked(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Validate `values`, and name the first bad setting as the user would type it."""
        try:
            return cls.model_validate(plain_value(values))
        except ValidationError as error:
            problem = error.errors()[0]
            name = prefix + ".".join(map(str, problem["loc"]))
            if problem["type"] == "missing":
                raise UserError(f"the setting {name}= is required") from None
            if problem["type"] == "extra_forbidden":
                raise UserError(f"unknown setting {name}") from None
            reason = problem["msg"].removeprefix("Value error, ")
            if not problem["loc"]:
                raise UserError(reason) from None
            if isinstance(problem["input"], dict):
                raise UserError(f"{name}.{reason}") from None
            raise UserError(f"{name}={problem['input']}: {reason[0].lower()}{reason[1:]}") from None

    def described(self, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
        """Each setting's dotted name, value and meaning."""
        for name, value in self:
            if isinstance(value, Settings):
                yield from value.described(f"{prefix}{name}.")
            else:
                yield prefix + name, value, type(self).model_fields[name].description or ""


def default(config: type[Settings], name: str, value: Any) -> Any:
    """An inherited field with another default. It keeps its bounds and its description."""
    field = copy.copy(config.model_fields[name])
    field.default = value
    return field
