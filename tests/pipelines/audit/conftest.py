import json
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from shardmill.pipelines.cli.app import app


@pytest.fixture
def command():
    """A command in this process. With --json, `values` is what it printed."""

    def run(*words):
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        values = json.loads(result.stdout) if "--json" in words else None
        return SimpleNamespace(status=result.exit_code, text=result.stdout, values=values)

    return run
