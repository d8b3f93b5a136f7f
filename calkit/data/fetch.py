"""One file over verified HTTPS."""

import sys
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

import pooch
import requests

from calkit.errors import InputError

TIMEOUT = 30  # seconds without an answer, not for the whole file
_CHUNK = 1 << 16

# The first kind of error that matches gives the advice.
_ADVICE = (
    (requests.exceptions.ProxyError, "The proxy failed: check HTTPS_PROXY."),
    (
        requests.exceptions.SSLError,
        "The server's certificate could not be verified. If your network has certificates of its own, "
        "set REQUESTS_CA_BUNDLE to their file.",
    ),
    (requests.HTTPError, "The server does not give the file."),
    (requests.RequestException, "Check the network."),
)


def fetch(url: str, folder: Path, sha256: str | None = None) -> Path:
    """Download into `folder`, through the proxy that the environment names, if any."""
    path = folder / url.rpartition("/")[2]
    downloader = pooch.HTTPDownloader(
        progressbar=sys.stderr.isatty(),
        chunk_size=_CHUNK,
        timeout=TIMEOUT,
        hooks={"response": _stay_on_https},
    )
    try:
        downloader(url, path, None)
    except requests.RequestException as error:
        advice = next(advice for kind, advice in _ADVICE if isinstance(error, kind))
        raise InputError(f"{url}: {error}. {advice}") from error
    if sha256 is not None and (found := pooch.file_hash(path)) != sha256:
        raise InputError(
            f"{url} is not the published file, so it was not opened: its SHA-256 is {found}, not {sha256}."
        )
    return path


def _stay_on_https(response: requests.Response, **_: Any) -> None:
    if response.is_redirect:
        target = urljoin(response.url, response.headers["location"])
        if urlsplit(target).scheme != "https":
            raise InputError(f"{response.url} redirects to {target}, which is not HTTPS.")
