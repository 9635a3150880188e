"""Tell URLs from paths, and keep their secrets out of messages and files."""

import os
import re
from urllib.parse import quote, unquote, urlsplit

from shardmill.schemas.errors import ConfigError, DatasetError


def is_url(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def is_object_url(location: str) -> bool:
    return location.startswith(("s3://", "gs://"))


def object_url(url: str) -> str:
    """An s3:// or gs:// URL as it is used, without a slash at its end."""
    if not re.fullmatch(r"[\w.-]+", url.split("/")[2]):
        raise ConfigError(
            f"{without_secrets(url)} must start with a bucket's name alone; "
            "credentials come from the environment"
        )
    return url.rstrip("/")


def path_of(url: str) -> str:
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        raise ConfigError(
            f"{without_secrets(url)} is no valid URL; in a password, write / # ? as %2F %23 %3F"
        ) from None
    return unquote(parts.path)


def origin_of(url: str) -> tuple[str, str | None, int]:
    """The scheme, host and port of an HTTP URL."""
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def below(url: str, path: str) -> str:
    """The URL of `path` in the folder at `url`, whose query it keeps."""
    folder, mark, query = url.partition("?")
    return f"{folder.rstrip('/')}/{quote(path)}{mark}{query}"


def without_secrets(location: str) -> str:
    """A URL without its password and its query, which may be a signature. A path stays as it is."""
    scheme, mark, rest = location.partition("://")
    if not mark:
        return location
    # A password that was not escaped can hold anything, so where no port follows the colon, all up to @ goes.
    rest = re.sub(r"^(?:[^/?#]*@|[^/:]*:(?!\d*(?:[/?#]|$)).*@)", "", rest) if scheme != "hf" else rest
    return f"{scheme}://{re.split('[?#]', rest)[0]}"


def absolute(location: str) -> str:
    """A path or URL as it may be recorded."""
    return without_secrets(location) if "://" in location else os.path.abspath(os.path.expanduser(location))


def climb(url: str, path: str) -> tuple[str, str]:
    """For a `path` that starts with `../`: the URL of the folder that it leads up to, and the rest of it."""
    folder, mark, query = url.partition("?") if is_url(url) else (url, "", "")
    while path.startswith("../"):
        folder, path = folder.rstrip("/").rpartition("/")[0], path.removeprefix("../")
        if "://" not in folder:
            raise DatasetError(f"there is no folder above {without_secrets(url)}")
    return folder + mark + query, path
