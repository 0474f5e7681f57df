"""Parses the JSON in a store's files. A fleet check parses a hundred thousand texts, and `json` is slow for that."""

import json
from typing import Any


def parse_json(text: str | bytes) -> Any:
    # A training that only writes to the store must not import it, since its platform lists what it imported.
    import pydantic_core

    try:
        return pydantic_core.from_json(text)
    except (ValueError, TypeError):
        # The quick parser refuses half a surrogate pair, which stands for a byte that is not UTF-8, and deep nesting.
        return json.loads(text)
