"""What the clients of stores and of web servers share: answers, failures, and when to ask again."""

import errno
import random
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, Protocol, TypeAlias

Span: TypeAlias = tuple[int, int]  # the first byte, and the one after the last
Sink: TypeAlias = Callable[[Any], object]  # takes each block of a download

STALL_SECONDS = 30  # in which nothing arrives, after which a request has failed
BLOCK_BYTES = 8 << 20  # of an upload or a download

# obstore's `client_options`. It reads them from the environment too, unless it is given any.
CLIENT_OPTION = re.compile(
    r"allow_(http|invalid_certificates)|(connect_|read_)?timeout|default_(headers|content_type)|user_agent"
    r"|(http[12]|pool|proxy)_\w+|root_certificate|randomize_addresses"
)
SECRET_NAME = re.compile(r"key|secret|token|password|sas|authorization|cookie", re.IGNORECASE)

_RETRIES_OF_SILENCE = 3  # for a server that has never answered, whose address is most likely mistyped
_ERRNOS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}


class ObjectVersion(NamedTuple):
    """Which contents an object has. Ranges may be put together only if they have the same, strong, tag."""

    size: int  # -1 if the server does not say
    tag: str  # the ETag, or else the time of the last change; empty if there is neither
    is_strong: bool

    @classmethod
    def of(cls, size: int, etag: str | None, modified: object) -> "ObjectVersion":
        return cls(size, (etag or str(modified or "")).strip('"'), bool(etag and not etag.startswith("W/")))

    @property
    def digest(self) -> int:
        """63 bits that stand for it, and are 0 only if it has no tag."""
        tag = f"{self.size} {self.tag}".encode()
        return (zlib.crc32(tag) << 31 ^ zlib.crc32(tag[::-1])) | 1 if self.tag else 0


UNKNOWN_VERSION = ObjectVersion(-1, "", False)
EMPTY_VERSION = ObjectVersion(0, "", False)  # what 416 says, in answer to a request for the first bytes


@dataclass(slots=True)
class Address:
    text: str  # a key, or for a web server the whole URL
    moved_to: str | None = None  # where its redirects last led


class Client(Protocol):
    def get(
        self, address: Address, span: Span | None, sink: Sink | None = None
    ) -> tuple[ObjectVersion, memoryview | None]:
        """One request. There are no bytes if they went to `sink`, or if the span was not served."""


class RequestError(Exception):
    """One request has failed. Its text may hold secrets, so it never reaches the user as it is."""

    def __init__(self, cause: str, status: int = 0, *, is_final: bool = False, wait: float = 0) -> None:
        super().__init__(cause)
        self.status = status  # 0 if there was no answer
        self.errno = _ERRNOS.get(status, errno.EIO)
        self.is_final = is_final or (0 < status < 500 and status not in (408, 429))
        self.wait = wait  # the seconds that the server asked for


class Backoff:
    """Reads obstore's `retry_config`. Its own retries ignore Retry-After, and cannot be interrupted."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        backoff = config.get("backoff", {})
        self._retries = int(config.get("max_retries", 10))
        self._patience: float = config.get("retry_timeout", timedelta(minutes=6)).total_seconds()
        self._first: float = backoff.get("init_backoff", timedelta(seconds=0.1)).total_seconds()
        self._longest: float = backoff.get("max_backoff", timedelta(seconds=15)).total_seconds()
        self._base = float(backoff.get("base", 2))
        self._retries_of_silence = self._retries if "max_retries" in config else _RETRIES_OF_SILENCE
        self._jitter = random.SystemRandom()  # ranks that failed together should not ask again together

    def pause(self, error: RequestError, tries: int, elapsed: float, has_answered: bool) -> float | None:
        """The seconds to wait before the next try. None if there should be no other."""
        if error.is_final or tries > (self._retries if has_answered else self._retries_of_silence):
            return None
        longest = min(self._first * self._base ** min(tries - 1, 50), self._longest)
        seconds = error.wait + self._jitter.uniform(longest / 2, longest)
        return seconds if elapsed + seconds <= self._patience else None
