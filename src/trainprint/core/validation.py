"""Validates settings against a pydantic model, and explains a failure in the user's terms."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from trainprint.core.errors import UsageError, did_you_mean

Model = TypeVar("Model", bound=BaseModel)


def validated(model: type[Model], section: str, values: Mapping[str, Any], known: Iterable[str] = ()) -> Model:
    """Build `model` from the settings under `section` ("" for the top level), or raise a UsageError.

    A misspelt key is compared with `known`, which defaults to the model's own fields.
    """
    try:
        return model.model_validate(dict(values))
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(part for part in (section, *problem["loc"]) if isinstance(part, str) and part.isidentifier())
        cause = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            key = ".".join(map(str, (section, *problem["loc"]))).lstrip(".")
            hint = did_you_mean(key, known or (f"{section}.{name}" for name in model.model_fields))
            cause = f"there is no setting '{key}'.{hint}"
        elif problem["type"] == "missing":
            cause = f"the setting '{key}' is required"
        # A rule about a whole section names the settings that it concerns by itself.
        elif not (problem["type"] == "value_error" and isinstance(problem["input"], dict)):
            cause = f"{key}={problem['input']!r:.200}: {cause[:1].lower()}{cause[1:]}"
        raise UsageError(cause) from error
