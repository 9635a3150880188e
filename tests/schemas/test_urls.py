import pytest

from shardmill.schemas import ConfigError
from shardmill.schemas.io.urls import below, path_of, without_secrets


@pytest.mark.parametrize("login", ["", "me@", "me:secret@", "me:se/cr#et@"])
def test_a_password_and_a_query_are_left_out(login):
    assert without_secrets(f"https://{login}host:8/a.txt?sig=secret") == "https://host:8/a.txt"


@pytest.mark.parametrize("url", ["http://[::1/a.txt", "http://me:se/cret@host/a.txt"])
def test_a_malformed_url_gets_a_message_without_its_password(url):
    with pytest.raises(ConfigError, match="no valid URL") as caught:
        path_of(url)
    assert "cret" not in str(caught.value)


def test_a_file_in_a_signed_folder_keeps_the_signature():
    assert below("https://host/data/?sig=x", "a b.txt") == "https://host/data/a%20b.txt?sig=x"
