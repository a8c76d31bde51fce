"""Web servers, whose URLs are fetched as they are written.

obstore would not do: it hides redirects and Retry-After, refuses a body of unknown length, and needs a client
for each signed URL.
"""

import base64
import email.utils
import http.client
import re
import ssl
import time
import urllib.request
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeAlias, TypeVar
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from aiotensor.stores.requests import (
    BLOCK_BYTES,
    CLIENT_OPTION,
    EMPTY_VERSION,
    SECRET_NAME,
    STALL_SECONDS,
    Address,
    ObjectVersion,
    RequestError,
    Sink,
    Span,
)

Result = TypeVar("Result")
Origin: TypeAlias = tuple[str, str]  # the scheme, and the host with its port
Connection: TypeAlias = http.client.HTTPConnection

_MOST_REDIRECTS = 10
_AS_WRITTEN = "".join(map(chr, range(33, 127)))
_SECONDS = {"n": 1e-9, "u": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


class WebClient:
    """Keeps connections open between requests. Making it checks the options, and sends nothing."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = client = options.get("client_options") or {}
        unknown = set(options) - {"client_options", "retry_config"}
        if unknown := unknown | {name for name in client if not CLIENT_OPTION.fullmatch(name)}:
            raise ValueError(
                f"an http(s) URL is fetched as it is written, and has no use for {sorted(unknown)}. To sign "
                "requests, give an s3://, gs:// or az:// URL"
            )
        limits = [_as_seconds(client[name]) for name in ("read_timeout", "timeout") if name in client]
        self._timeout = min(limits, default=STALL_SECONDS)
        self._headers = {"user-agent": client.get("user_agent", "aiotensor")}
        self._headers |= {name.lower(): value for name, value in client.get("default_headers", {}).items()}
        if any(re.search("[\r\n]", str(value)) for value in self._headers.values()):
            raise ValueError("a value of default_headers has a line break in it")
        self._proxies: dict[Origin, SplitResult | None] = {}
        self._tls: ssl.SSLContext | None = None
        self._idle: dict[Origin, list[Connection]] = {}
        weakref.finalize(self, _close_all, self._idle)

    def get(
        self, address: Address, span: Span | None, sink: Sink | None = None
    ) -> tuple[ObjectVersion, memoryview | None]:
        origin, connection, response = self._resolve(address, span)
        try:
            if response.status == 416 and span:
                return EMPTY_VERSION, None
            if response.status not in (200, 206 if span else 200):
                reason = http.client.responses.get(response.status, "")  # the server's own may hold secrets
                cause = f"The server answered {response.status} {reason}"
                raise RequestError(cause, response.status, wait=_retry_after(response))
            served = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.getheader("Content-Range", ""))
            size = int(served[2]) if served else response.length if response.status == 200 else None
            tags = response.getheader("ETag"), response.getheader("Last-Modified")
            version = ObjectVersion.of(-1 if size is None else size, *tags)
            if span and not (served and int(served[1]) == span[0]):
                return version, None
            if sink is None:
                return version, memoryview(_exchange(response.read))
            while block := _exchange(lambda: response.read(BLOCK_BYTES)):
                sink(block)
            if response.length:
                raise RequestError(f"The connection was closed with {response.length} bytes to come")
            return version, None
        finally:
            self._give_back(origin, connection, response)

    def _resolve(
        self, address: Address, span: Span | None
    ) -> tuple[Origin, Connection, http.client.HTTPResponse]:
        """Follows redirects, and remembers where they led until that place refuses, as on expiry."""
        given = urlsplit(address.text)
        remembered = address.moved_to
        target = remembered or address.text
        for _ in range(_MOST_REDIRECTS):
            parts = _exchange(lambda: urlsplit(target))  # noqa: B023
            origin = _origin_of(parts)
            if parts.scheme != "https" and (parts.scheme, given.scheme) != ("http", "http"):
                raise RequestError("The server redirects to a URL that is not https", is_final=True)
            headers = self._headers | _credentials("authorization", given)
            if origin != _origin_of(given):
                headers = {name: value for name, value in headers.items() if not SECRET_NAME.search(name)}
            if span:
                headers["range"] = f"bytes={span[0]}-{span[1] - 1}"
            connection, response = _exchange(lambda: self._send(origin, parts, headers))  # noqa: B023
            if response.status in (301, 302, 303, 307, 308) and (moved := response.getheader("Location")):
                target = urljoin(target, moved)
            elif remembered and response.status in (400, 401, 403, 404, 410):
                target, remembered = address.text, None
            else:
                address.moved_to = target if target != address.text else None
                return origin, connection, response
            self._give_back(origin, connection, response)
        raise RequestError(f"The server redirects more than {_MOST_REDIRECTS} times", is_final=True)

    def _send(
        self, origin: Origin, url: SplitResult, headers: dict[str, Any]
    ) -> tuple[Connection, http.client.HTTPResponse]:
        path = quote((url.path or "/") + "?" * bool(url.query) + url.query, _AS_WRITTEN)
        if (proxy := self._proxy_for(origin)) and url.scheme == "http":
            path, headers = f"http://{origin[1]}{path}", headers | _credentials("proxy-authorization", proxy)
        while True:
            try:
                connection, is_new = self._idle[origin].pop(), False
            except LookupError:
                connection, is_new = self._connect(origin, proxy), True
            try:
                connection.request("GET", path, headers=headers)
                return connection, connection.getresponse()
            except BaseException as error:
                connection.close()
                if is_new or not isinstance(error, ConnectionError | ssl.SSLEOFError):
                    raise  # or else the server had closed it while it was idle

    def _proxy_for(self, origin: Origin) -> SplitResult | None:
        if origin not in self._proxies:
            proxies = urllib.request.getproxies_environment()
            if "proxy_url" in self._options:
                proxies = {"all": self._options["proxy_url"], "no": self._options.get("proxy_excludes", "")}
            proxy = proxies.get(origin[0]) or proxies.get("all")
            is_direct = not proxy or urllib.request.proxy_bypass_environment(origin[1], proxies)  # type: ignore[attr-defined]
            self._proxies[origin] = None if is_direct else urlsplit(f"//{str(proxy).rpartition('//')[2]}")
        return self._proxies[origin]

    def _connect(self, origin: Origin, proxy: SplitResult | None) -> Connection:
        host = _origin_of(proxy)[1] if proxy else origin[1]
        if origin[0] == "http":
            return http.client.HTTPConnection(host, timeout=self._timeout)
        if self._tls is None:
            context = ssl.create_default_context()
            for pem in filter(None, map(self._options.get, ("root_certificate", "proxy_ca_certificate"))):
                context.load_verify_locations(cadata=pem if isinstance(pem, str) else pem.decode())
            if str(self._options.get("allow_invalid_certificates")).lower() == "true":
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            self._tls = context
        connection = http.client.HTTPSConnection(host, timeout=self._timeout, context=self._tls)
        if proxy:
            connection.set_tunnel(origin[1], headers=_credentials("proxy-authorization", proxy))
        return connection

    def _give_back(self, origin: Origin, connection: Connection, response: http.client.HTTPResponse) -> None:
        response.close()
        if response.length == 0 and not response.will_close:
            self._idle.setdefault(origin, []).append(connection)
        else:
            connection.close()


def _exchange(step: Callable[[], Result]) -> Result:
    try:
        return step()
    except TimeoutError:
        raise RequestError("The server has stalled: the request timed out") from None
    except OSError as error:
        raise RequestError(str(error), is_final=isinstance(error, ssl.SSLCertVerificationError)) from None
    except (http.client.HTTPException, ValueError) as error:  # whose text may repeat the request
        raise RequestError(f"The answer is cut short or not valid ({type(error).__name__})") from None


def _origin_of(url: SplitResult) -> Origin:
    return url.scheme, url.netloc.rpartition("@")[2]


def _credentials(header: str, url: SplitResult) -> dict[str, str]:
    if "@" not in url.netloc:
        return {}
    pair = unquote(f"{url.username}:{url.password or ''}")
    return {header: f"Basic {base64.b64encode(pair.encode()).decode()}"}


def _retry_after(response: http.client.HTTPResponse) -> float:
    text = response.getheader("Retry-After", "")
    if text.isdecimal():
        return float(text)
    with suppress(ValueError):
        return max(email.utils.parsedate_to_datetime(text).timestamp() - time.time(), 0)
    return 0


def _as_seconds(given: str | timedelta) -> float:
    """From a duration as obstore takes it, such as "2h 37min"."""
    if isinstance(given, timedelta):
        return given.total_seconds()
    if not (spans := re.findall(r"(\d+) *(ms|[nusmhdw])", str(given))):
        raise ValueError(f"a timeout must be a timedelta, or text such as '30s'; got {given!r}")
    return sum(int(count) * _SECONDS[unit] for count, unit in spans)


def _close_all(idle: dict[Origin, list[Connection]]) -> None:
    for connections in idle.values():
        for connection in connections:
            connection.close()
