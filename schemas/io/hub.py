"""The Hugging Face Hub's address and the user's token, with or without huggingface_hub."""

import os
import posixpath
from pathlib import Path
from urllib.parse import quote, unquote

from shardmill.schemas.errors import ConfigError


def hub_endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def is_on_hub(url: str) -> bool:
    return url.startswith(f"{hub_endpoint()}/")


def split_repo(name: str) -> tuple[str, str]:
    """`owner/name[/path]` as the repository, and the path in it or nothing."""
    names = name.split("/")
    return "/".join(names[:2]), "/".join(names[2:])


def parse_hub_url(url: str) -> tuple[str, str, str]:
    """The repository, revision and path of `[hf://][datasets/]owner/name[@revision][/path]`, as written."""
    pinned, path = split_repo(url.removeprefix("hf://").removeprefix("datasets/"))
    repo, _, revision = pinned.partition("@")
    return repo, revision, path


def hub_file_url(folder: str, path: str) -> str:
    """Of `path` in the `folder` at an hf:// URL."""
    repo, revision, inner = parse_hub_url(folder)
    revision = quote(unquote(revision) or "main", safe="")  # A slash in it is written %2F.
    return f"{hub_endpoint()}/datasets/{repo}/resolve/{revision}/{quote(posixpath.join(inner, path))}"


def _find_token() -> str | None:
    try:
        from huggingface_hub import get_token
    except ImportError:
        return _stored_token()
    # Only the library renews the token of a login in the browser, which a long run can outlast.
    return get_token()


def _stored_token() -> str | None:
    """From the environment, or else from the file that `hf auth login` writes."""
    if token := (os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN", "")).strip():
        return token
    home = os.environ.get(
        "HF_HOME", os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    )
    path = os.path.expandvars(
        os.path.expanduser(os.environ.get("HF_TOKEN_PATH", os.path.join(home, "token")))
    )
    try:
        return Path(path).read_text().strip() or None
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ConfigError(
            f"cannot read the Hub's token from {path}: {error.strerror}; set HF_TOKEN"
        ) from None


def hub_token_for(url: str) -> dict[str, str]:
    """The header that logs in, if `url` is the Hub's. It must not follow a redirect to another origin."""
    is_disabled = os.environ.get("HF_HUB_DISABLE_IMPLICIT_TOKEN", "").upper() in ("1", "ON", "YES", "TRUE")
    token = is_on_hub(url) and not is_disabled and _find_token()
    return {"Authorization": f"Bearer {token}"} if token else {}
