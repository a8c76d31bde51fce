"""Objects behind a URL, reached through obstore, whose calls block and let go of the GIL."""

import copy
import errno
import functools
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import quote

from aiotensor.errors import FormatError
from aiotensor.extras import require
from aiotensor.stores.local import spool
from aiotensor.stores.sources import ByteSource, Identity, Location, MemorySource

Result = TypeVar("Result")

SCHEMES = ("s3", "gs", "az", "http", "https")
MOST_REQUESTS = 16  # of one load from a URL

_READ_AHEAD = 256 << 10  # most headers then take a single request
_PART_BYTES = 8 << 20  # of an upload, or of a download that cannot use ranges
_MOST_PARTS = 10_000  # S3's limit for one upload

# obstore's own limit, of 30 s for a whole request, would end a long download that is making progress.
_TIMEOUTS = {"timeout": "24h", "read_timeout": "30s"}

_URL = re.compile(r"(?P<root>[^/]*//[^/?#]*)(?P<path>[^?#]*)(?P<query>.*)", re.DOTALL)
_WEB_ROOT = re.compile(r"\w+://(.*@)?([^:@]+|\[.*\])(:\d*)?")
_SECRET_OPTION = re.compile(r"key|secret|token|password|sas|authorization|cookie", re.IGNORECASE)
_NO_RANGES = re.compile(r"non-partial response|Range request not supported|status code: 416")


def without_secrets(text: str) -> str:
    """`text` with no user name, password or query in any of its URLs."""
    return re.sub(r"(://[^\s?#]*)[?#]\S*", r"\1", re.sub(r"://[^/\s]*@", "://", text))


def _secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif isinstance(value, str) and len(value) > 3 and _SECRET_OPTION.search(str(name)):
            yield value


class Url(Location):
    is_remote = True

    def __init__(self, operation: str, url: str, options: Mapping[str, Any]) -> None:
        self._operation = operation
        self._options = dict(options)
        self._given_up = threading.Event()  # shared with the URLs made from this one
        parts = _URL.fullmatch(url)
        assert parts is not None
        self._root, self._path, self._query = parts.groups()
        self.is_web = url.lower().startswith("http")
        # Secrets in the wrong place could not be kept out of messages, so these say nothing of the URL.
        if self.is_web and not _WEB_ROOT.fullmatch(self._root):
            raise ValueError(f"{operation}: the URL has no valid host and port; percent-encode any password")
        if not self.is_web and ("?" in self._query or ":" in self._root.partition("//")[2]):
            raise ValueError(
                f"{operation}: the URL of a store holds only a bucket and a key; "
                "pass credentials and the endpoint in storage_options"
            )
        if not self.is_web:  # a key is taken as it is written
            self._path, self._query = self._path + self._query, ""

    @property
    def name(self) -> str:  # type: ignore[override]
        return without_secrets(self._root) + self._path

    @property
    def identity(self) -> Identity:
        endpoints = [str(value) for name, value in self._options.items() if "endpoint" in name.lower()]
        return Identity((self._root, *endpoints), self._path.strip("/"))

    def _at(self, folder: str, name: str) -> "Url":
        other = copy.copy(self)
        other._path = f"{folder}/{quote(name) if self.is_web else name}"
        if self.is_web:  # there the store is made for one URL, so that its query is sent as it was signed
            vars(other).pop("store", None)
        return other

    def inside(self, name: str) -> "Url":
        return self._at(self._path.rstrip("/"), name)

    def beside(self, name: str) -> "Url":
        return self._at(self._path.rpartition("/")[0], name)

    # Requests

    @functools.cached_property
    def store(self) -> Any:
        """obstore's client. Making it checks the options, and sends nothing."""
        library = require(self._operation, "obstore.store")
        options = dict(self._options)
        client = options["client_options"] = dict(options.get("client_options") or {})
        if any(str(address).lower().startswith("http://") for address in (self._root, *options.values())):
            client.setdefault("allow_http", True)  # or obstore refuses the address that it was given
        if not any("timeout" in str(name).lower() for name in (*options, *client)):
            client |= _TIMEOUTS
        try:
            return library.from_url(self._root + (self._path + self._query) * self.is_web, **options)
        except Exception as error:
            cause = self._cause_of(error)
        raise ValueError(f"{self._operation}: cannot use {self.name} with these storage_options: {cause}")

    @property
    def _key(self) -> str:
        return "" if self.is_web else self._path.strip("/")

    def _cause_of(self, error: Exception) -> str:
        # What a server answers may repeat the request's credentials, so only its error code is kept.
        text = str(error)
        cause = re.sub(r"(status code: \d+[^:]*):.*", r"\1", text.partition("\n")[0])
        if code := re.search(r"<Code>(\w+)</Code>", text):
            cause += f" ({code[1]})"
        for secret in _secrets_in(self._options):
            cause = cause.replace(secret, "...")
        return without_secrets(cause)[:500]

    def attempt(self, request: Callable[[], Result]) -> Result:
        """The result of a call into obstore, or an OSError that names this URL and holds no secret."""
        errors = require(self._operation, "obstore.exceptions")
        if self._given_up.is_set():
            raise OSError(errno.ECANCELED, "The load was given up", self.name)
        try:
            return request()
        except (errors.BaseError, OSError, ValueError) as error:
            cause = self._cause_of(error)
            if isinstance(error, FileNotFoundError):
                number = errno.ENOENT
            elif isinstance(error, errors.PermissionDeniedError | errors.UnauthenticatedError):
                number = errno.EACCES
            else:
                number = errno.ENOTSUP if _NO_RANGES.search(cause) else errno.EIO
        # Out here it has no __context__, which would keep the first message for a log to print.
        raise OSError(number, cause, self.name)

    def give_up(self) -> None:
        self._given_up.set()

    def get(self, **options: Any) -> Any:
        return self.attempt(functools.partial(self.store.get, self._key, options=options))

    def open(self) -> ByteSource:
        try:
            response = self.get(range=(0, _READ_AHEAD))
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
        else:
            if response.meta["e_tag"]:
                return RemoteObject(self, response)
        # With no ranges, or no tag to tell versions apart, only a single request gives one version.
        parts = self.get().stream(_PART_BYTES)
        return spool(iter(lambda: self.attempt(lambda: next(parts, None)), None), self)

    def open_or_list(self, guesses: Iterable[str]) -> ByteSource | list[str]:
        missing = FileNotFoundError(errno.ENOENT, "There is no file to read in this folder", self.name)
        if self._path and not self._path.endswith("/"):
            try:
                return self.open()
            except FileNotFoundError as error:  # a store has no folders, only keys that begin alike
                missing = error
        if self.is_web:  # nor can a web server list them
            for name in guesses:
                try:
                    return self.inside(name).open()
                except FileNotFoundError:
                    pass
            raise missing
        try:
            found = self.attempt(functools.partial(self.store.list_with_delimiter, self._key))["objects"]
        except OSError as error:
            if self._path.endswith("/"):
                raise
            missing.add_note(f"It cannot be listed as a folder either: {error.strerror}")
            found = []
        if not found:
            raise missing
        return [item["path"].rpartition("/")[2] for item in found]

    def pending_write(self, data: bytes) -> "_Upload":
        part_bytes = max(_PART_BYTES, len(data) // _MOST_PARTS + 1)
        return _Upload(self, functools.partial(self.store.put, self._key, data, chunk_size=part_bytes))

    def remove(self) -> None:
        self.attempt(functools.partial(self.store.delete, self._key))


class _Upload:
    """A store shows an object only once all of it has arrived, so there is no more to do after sending it."""

    def __init__(self, url: Url, put: Callable[[], object]) -> None:
        self._url = url
        self._put = put

    def flush(self) -> None:
        self._url.attempt(self._put)

    def commit(self) -> None:
        pass

    def discard(self) -> None:
        pass


class RemoteObject(ByteSource):
    """The version of an object that `response`, to a request for its first bytes, came from."""

    is_remote = True

    def __init__(self, url: Url, response: Any) -> None:
        self.location = self._url = url
        self.path = url.name
        self.size = response.meta["size"]
        self._tag = response.meta["e_tag"]
        self._recent = 0, memoryview(url.attempt(response.bytes))

    def _get(self, begin: int, end: int) -> memoryview:
        start, recent = self._recent
        if start <= begin and end <= start + len(recent):
            return recent[begin - start : end - start]
        try:
            response = self._url.get(range=(begin, end))
        except OSError as error:
            if "status code: 416" not in str(error):  # 416: the object has shrunk
                raise
        else:
            if (response.meta["e_tag"], response.meta["size"]) == (self._tag, self.size):
                data = memoryview(self._url.attempt(response.bytes))
                if len(data) != end - begin:
                    raise OSError(errno.EIO, f"Only {len(data)} of {end - begin} bytes arrived", self.path)
                return data
        raise FormatError(f"{self.path} changed while it was read: the server now has another version")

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
