"""The `shardmill` command."""

from shardmill.pipelines.cli.app import main

__all__ = ["main"]
