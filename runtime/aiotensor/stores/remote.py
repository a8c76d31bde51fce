"""Objects behind a URL. Every request blocks, is tried again if it fails, and raises no secret."""

import errno
import functools
import itertools
import logging
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import IO, Any, TypeVar
from urllib.parse import quote

from aiotensor.errors import FormatError
from aiotensor.stores.cloud import ENVIRONMENT_PREFIXES, CloudClient
from aiotensor.stores.local import FileSource
from aiotensor.stores.progress import ProgressLine
from aiotensor.stores.requests import (
    BLOCK_BYTES,
    SECRET_NAME,
    UNKNOWN_VERSION,
    Address,
    Backoff,
    Client,
    ObjectVersion,
    RequestError,
    Span,
)
from aiotensor.stores.sources import ByteSource, Identity, Location, MemorySource
from aiotensor.threads import ThreadPool

Result = TypeVar("Result")

SCHEMES = (*ENVIRONMENT_PREFIXES, "http", "https")
MOST_REQUESTS = 16  # of one load from a URL

_READ_AHEAD = 256 << 10  # most headers then take a single request
_BLOCKS_AHEAD = 4  # of one download
_LONG_PAUSE = 5  # seconds, which the log explains

_URL = re.compile(r"(?P<root>[^/]*//[^/?#]*)(?P<path>[^?#]*)(?P<query>.*)", re.DOTALL)
_WEB_ROOT = re.compile(r"\w+://(.*@)?([^:@]+|\[.*\])(:\d*)?")
# The parts of a query that say who may read an object, and until when, and not which object it is.
_SIGNATURE = re.compile(r"(?i)(?<=[?&])(x-(amz|goog)-[\w-]+|s(ig|e|t|k\w+)|signature|expires|policy)=[^&\0]*")

_downloads = ThreadPool(MOST_REQUESTS, "download")


def without_secrets(text: str) -> str:
    """`text` with no user name, password or query in any of its URLs."""
    return re.sub(r"(://[^\s?#]*)[?#]\S*", r"\1", re.sub(r"://[^/\s]*@", "://", text))


def without_signatures(text: str) -> str:
    """The same for URLs that name the same objects, however often they have been signed anew."""
    return _SIGNATURE.sub("", text) if "?" in text else text


def _secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif isinstance(value, str) and len(value) > 3 and SECRET_NAME.search(str(name)):
            yield value


class StoreSession:
    """What the URLs of one call or one data set share: its `storage_options`, and its connections."""

    def __init__(self, operation: str, options: Mapping[str, Any] | None) -> None:
        if options is not None and not isinstance(options, Mapping):
            raise TypeError(f"{operation}: storage_options must be a dict, got {type(options).__name__}")
        self.operation = operation
        self.options = dict(options or {})
        self.given_up = threading.Event()
        self._clients: dict[tuple[int, str], tuple[Client, Backoff]] = {}
        self._has_answered = False
        self._quiet_until = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return StoreSession, (self.operation, self.options)

    def connect(self, url: "Url") -> tuple[Client, Backoff]:
        """The first call checks the options. It sends nothing."""
        key = os.getpid(), "" if url.is_web else url.root  # a forked child must not use its parent's sockets
        if key in self._clients:
            return self._clients[key]
        from aiotensor.stores.web import WebClient  # here, since http.client is slow to import

        try:
            client = (
                WebClient(self.options) if url.is_web else CloudClient(self.operation, url.root, self.options)
            )
            return self._clients.setdefault(key, (client, Backoff(self.options.get("retry_config") or {})))
        except ImportError:
            raise
        except Exception as error:
            cause = self._without_secrets(str(error).partition("\n")[0])
        raise ValueError(f"{self.operation}: cannot use {url.name} with these storage_options: {cause}")

    def _without_secrets(self, text: str) -> str:
        for secret in _secrets_in(self.options):
            text = text.replace(secret, "...")
        return without_secrets(text)[:700]

    def attempt(self, url: "Url", request: Callable[[Any], Result]) -> Result:
        """`request` of the client, until it succeeds; or an OSError that names the URL and the cause."""
        client, backoff = self.connect(url)
        began = time.monotonic()
        for tries in itertools.count(1):
            if self.given_up.is_set():
                raise OSError(errno.ECANCELED, "The load was given up", url.name)
            try:
                result = request(client)
                self._has_answered = True
                return result
            except RequestError as error:
                self._has_answered |= bool(error.status)
                pause = backoff.pause(error, tries, time.monotonic() - began, self._has_answered)
                number, cause = error.errno, self._without_secrets(str(error))
                cause += f", and asks for a wait of {error.wait:.0f} s" * bool(error.wait)
            if pause is None:
                break
            if pause > _LONG_PAUSE and time.monotonic() > self._quiet_until:  # once, for all the threads
                self._quiet_until = time.monotonic() + pause
                logging.getLogger("aiotensor").warning(
                    "%s: %s; trying again in %.0f s", url.name, cause, pause
                )
            self.given_up.wait(pause)
        # Out here it has no __context__, which would keep the first message for a log to print.
        raise OSError(number, cause + f" (tried {tries} times)" * (tries > 1), url.name)


class Url(Location):
    is_remote = True

    def __init__(self, session: StoreSession, text: str) -> None:
        self.session = session
        parts = _URL.fullmatch(text)
        assert parts is not None
        self.root, self._path, self._query = parts.groups()
        self.is_web = text[:4].lower() == "http"
        # Secrets in the wrong place could not be kept out of messages, so these say nothing of the URL.
        if self.is_web and not _WEB_ROOT.fullmatch(self.root):
            raise ValueError(
                f"{session.operation}: the URL has no valid host and port; percent-encode any password"
            )
        if not self.is_web and (re.search(r"\?[\w-]+=", self._query) or ":" in self.root.partition("//")[2]):
            raise ValueError(
                f"{session.operation}: the URL of a store holds only a bucket and a key; "
                "pass credentials and the endpoint in storage_options"
            )
        if not self.is_web:  # a key is taken as it is written
            self._path, self._query = self._path + self._query, ""
        self._address = Address(text if self.is_web else self._path.strip("/"))

    @property
    def name(self) -> str:  # type: ignore[override]
        return without_secrets(self.root) + self._path

    @property
    def identity(self) -> Identity:
        endpoints = [str(value) for name, value in self.session.options.items() if "endpoint" in name.lower()]
        store = without_secrets(self.root), without_signatures(self._query), *endpoints
        return Identity(store, self._path.strip("/"))

    def _at(self, folder: str, name: str) -> "Url":
        return Url(self.session, f"{self.root}{folder}/{quote(name) if self.is_web else name}{self._query}")

    def inside(self, name: str) -> "Url":
        return self._at(self._path.rstrip("/"), name)

    def beside(self, name: str) -> "Url":
        return self._at(self._path.rpartition("/")[0], name)

    def give_up(self) -> None:
        self.session.given_up.set()

    # Reading

    def get(self, span: Span | None = None) -> tuple[ObjectVersion, memoryview | None]:
        """The object, or a span of it. There are no bytes if the server does not serve that span."""

        def request(client: Client) -> tuple[ObjectVersion, memoryview | None]:
            return client.get(self._address, span)

        return self.session.attempt(self, request)

    def version(self) -> ObjectVersion:
        """As it is now. It is not strong unless the server takes ranges."""
        version, data = self.get((0, 1))  # a URL that is signed for GET refuses HEAD
        return version if data is not None else version._replace(is_strong=False)

    def read(self, version: ObjectVersion, begin: int, end: int) -> memoryview:
        """Some bytes of that version, which is strong."""
        found, data = self.get((begin, end))
        if data is None or found != version:
            raise self.changed()
        if len(data) != end - begin:
            raise OSError(errno.EIO, f"Only {len(data)} of {end - begin} bytes arrived", self.name)
        return data

    def changed(self) -> FormatError:
        return FormatError(f"{self.name} changed while it was read: the server now has another version")

    def blocks(self, version: ObjectVersion) -> Iterator[memoryview]:
        """All of that version, which is strong, in order. The next few are on their way meanwhile."""
        ahead: deque[Future[memoryview]] = deque()
        try:
            for begin in range(0, version.size, BLOCK_BYTES):
                ahead.append(
                    _downloads.submit(self.read, version, begin, min(begin + BLOCK_BYTES, version.size))
                )
                if len(ahead) == _BLOCKS_AHEAD:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            for block in ahead:
                block.cancel()

    def copy_to(
        self, file: IO[bytes], version: ObjectVersion, advance: Callable[[int], object] = lambda nbytes: None
    ) -> None:
        """Fill an empty file with that version. `advance` is told the size of each block."""

        def write(block: Any) -> None:
            advance(file.write(block))

        def in_one_request(client: Client) -> ObjectVersion:
            advance(-file.tell())
            file.seek(0)
            file.truncate()
            return client.get(self._address, None, write)[0]

        if version.is_strong:
            for block in self.blocks(version):
                write(block)
        elif self.session.attempt(self, in_one_request).tag != version.tag and version.tag:
            raise self.changed()
        file.flush()

    def open(self) -> ByteSource:
        version, start = self.get((0, _READ_AHEAD))
        if start is not None and version.is_strong:
            return RemoteObject(self, version, start)
        import tempfile

        # With no ranges, or no strong tag, only a single request is certain to give one version.
        with tempfile.NamedTemporaryFile(prefix="aiotensor-") as file:
            self.copy_to(file, UNKNOWN_VERSION)
            return FileSource(file.name, self)

    # Folders. A store has none, only keys that begin alike.

    def check_can_be_listed(self) -> None:
        if self.is_web:
            raise ValueError(
                f"{self.session.operation}: a web server cannot list {self.name}, so neither a folder nor a "
                "glob works there. Name the files, in a list or with braces, as in train-{000..099}.tar"
            )

    def listing(self, is_deep: bool) -> dict[str, ObjectVersion]:
        """The objects in this folder, or with `is_deep` under it, by their paths from here."""
        self.check_can_be_listed()
        folder = self._address.text

        def request(client: CloudClient) -> dict[str, ObjectVersion]:
            with ProgressLine(f"{self.session.operation}: listing {self.name}", 0, "objects") as progress:
                return client.list(folder, is_deep, progress.advance)

        found = self.session.attempt(self, request)
        folders = {folder, *(key.rpartition("/")[0] for key in found)}  # tools mark them with empty objects
        start = len(folder) + bool(folder)
        return {key[start:]: version for key, version in found.items() if version.size or key not in folders}

    def open_or_list(self, guesses: Iterable[str]) -> ByteSource | list[str]:
        # Without the right to list, S3 answers 403 for a key that is missing.
        unknown = FileNotFoundError, PermissionError
        first: OSError = FileNotFoundError(errno.ENOENT, "There is no file to read in this folder", self.name)
        if is_file_name := self._path and not self._path.endswith("/"):
            try:
                return self.open()
            except unknown as error:
                first = error
        try:
            if not self.is_web:
                if names := list(self.listing(is_deep=False)):
                    return names
                guesses = ()
        except unknown as error:
            first = first if is_file_name else error
        for name in guesses:
            try:
                return self.inside(name).open()
            except unknown as error:
                first = error if isinstance(error, PermissionError) and not is_file_name else first
        raise first

    # Writing

    def pending_write(self, data: bytes) -> "_Upload":
        self.session.connect(self)
        key = self._address.text
        return _Upload(functools.partial(self.session.attempt, self, lambda client: client.put(key, data)))

    def remove(self) -> None:
        self.session.attempt(self, lambda client: client.delete(self._address.text))


class _Upload:
    """A store shows an object only once all of it has arrived, so there is no more to do after sending it."""

    def __init__(self, put: Callable[[], object]) -> None:
        self._put = put

    def flush(self) -> None:
        self._put()

    def commit(self) -> None:
        pass

    def discard(self) -> None:
        pass


class RemoteObject(ByteSource):
    """One strong version of an object, of which `start` has the first bytes."""

    is_remote = True

    def __init__(self, url: Url, version: ObjectVersion, start: memoryview) -> None:
        self.location = self._url = url
        self.path = url.name
        self.size = version.size
        self._version = version
        self._recent = 0, start

    def _get(self, begin: int, end: int) -> memoryview:
        start, recent = self._recent
        if start <= begin and end <= start + len(recent):
            return recent[begin - start : end - start]
        return self._url.read(self._version, begin, end)

    def read(self, offset: int, count: int) -> bytes:
        end = min(offset + count, self.size)
        if end <= offset:
            return b""
        start, recent = self._recent
        if offset < start or end > start + len(recent):  # parsers read a few bytes at a time
            self._recent = offset, self._get(offset, min(max(end, offset + _READ_AHEAD), self.size))
        return self._get(offset, end).tobytes()

    def fetch(self, begin: int, end: int) -> ByteSource:
        return MemorySource(self.path, self._get(begin, end), begin)

    def suspend(self) -> None:
        self._recent = 0, memoryview(b"")
