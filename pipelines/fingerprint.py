"""Name things by their content."""

import hashlib
import json


def fingerprint_of(value: object) -> str:
    """128 bits that stand for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
