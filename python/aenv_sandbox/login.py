"""Which server to talk to, and with what key. The rules are those of the `aenv` command."""

import ipaddress
import os
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from .errors import RequestError

DEFAULT_URL = "http://127.0.0.1:8000"


@dataclass(frozen=True)
class Login:
    url: str
    api_key: str = field(repr=False)


def find_login(url: str | None, api_key: str | None) -> Login:
    url = _given(url) or _given(os.environ.get("AENV_URL"))
    api_key = _given(api_key) or _given(os.environ.get("AENV_API_KEY"))
    is_url_given = bool(url)
    stored = None if url and api_key else _stored_login("credentials.toml", "is damaged; run `aenv auth` again")
    url = _checked_url(url or (stored.url if stored else DEFAULT_URL))
    # A stored key goes only to the server that it was stored for.
    if not api_key and stored and stored.url.rstrip("/") == url:
        api_key = stored.api_key
    try:
        api_key = api_key or _local_key(url)
    except RequestError:
        # AgentENV's login comes last, so that one left from earlier cannot redirect a setup that works without it.
        theirs = None if stored else _stored_login("credentials", "is not a login that aenv can read; run `aenv auth`")
        if not theirs or (is_url_given and theirs.url.rstrip("/") != url):
            raise
        url, api_key = _checked_url(theirs.url), theirs.api_key
    if not (api_key.isascii() and api_key.isprintable()):
        raise RequestError("the API key contains a character that no key has; copy it again")
    return Login(url, api_key)


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _given(value: str | None) -> str:
    return (value or "").strip()


def _checked_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or parts.query or parts.fragment:
        raise RequestError(f"{url!r} is not a server's URL; write it like {DEFAULT_URL}")
    return url.rstrip("/")


def _stored_login(name: str, complaint: str) -> Login | None:
    configured = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    directory = configured if configured.is_absolute() else Path.home() / ".config"
    path = directory / "aenv" / name
    try:
        stored = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return Login(str(stored["url"]).strip(), str(stored["api_key"]).strip())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}; set AENV_URL and AENV_API_KEY") from None
    except (ValueError, KeyError):
        # The parser's own error could quote the key.
        raise RequestError(f"{path} {complaint}") from None


def _local_key(url: str) -> str:
    """The key of a server on this machine."""
    advice = f"no API key for {url}; run `aenv auth`, or set AENV_API_KEY"
    if not is_loopback(url):
        raise RequestError(advice)
    home = Path(os.environ.get("AENV_HOME", "/var/lib/aenv"))
    try:
        return (home / "secrets/api-key").read_text(encoding="utf-8").strip()
    except OSError as error:
        raise RequestError(f"{advice} ({error})") from None
