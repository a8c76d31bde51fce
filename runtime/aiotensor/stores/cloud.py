"""S3, Google Cloud Storage and Azure, through obstore, whose calls block and let go of the GIL."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from aiotensor.extras import require
from aiotensor.stores.requests import (
    BLOCK_BYTES,
    CLIENT_OPTION,
    EMPTY_VERSION,
    STALL_SECONDS,
    UNKNOWN_VERSION,
    Address,
    ObjectVersion,
    RequestError,
    Sink,
    Span,
)

Result = TypeVar("Result")

ENVIRONMENT_PREFIXES = {"s3": "aws_", "gs": "google_", "az": "azure_"}

_MOST_PARTS = 10_000  # S3's limit for one upload
# obstore cannot tell an upload that has stalled from a slow one, so a part gets the time for this rate.
_SLOWEST_UPLOAD = 8 << 10  # bytes a second
_NO_RANGES = re.compile(r"non-partial response|Range request not supported")
_NETWORK_CAUSES = r"(TimedOut|Connection(Refused|Reset)|dns error|InvalidCertificate)"
_PROFILE_REMEDY = (
    "obstore does not read AWS_PROFILE. Run `eval $(aws configure export-credentials --format env)`, or "
    "pass storage_options={'credential_provider': obstore.auth.boto3.Boto3CredentialProvider()}"
)

_first_process: list[int] = []  # that sent a request. A fork does not copy obstore's threads


class CloudClient:
    """One bucket. Making it checks the options, and sends nothing."""

    def __init__(self, operation: str, root: str, options: Mapping[str, Any]) -> None:
        self._library = require(operation, "obstore.store")
        self._errors = require(operation, "obstore.exceptions")
        self._operation, self._root = operation, root
        prefix = ENVIRONMENT_PREFIXES[root[:2].lower()]
        inherited = {
            name.lower(): text for name, text in os.environ.items() if name.lower().startswith(prefix)
        }
        settings = {
            name.lower().removeprefix(prefix): value
            for name, value in (inherited | {**(options.get("config") or {}), **options}).items()
        }
        is_plain = any("endpoint" in name and str(settings[name]).startswith("http://") for name in settings)
        self._client_options = {
            "timeout": "24h",  # obstore's own 30 s would end a long download that is making progress
            "allow_http": is_plain,
            **{name: value for name, value in settings.items() if CLIENT_OPTION.fullmatch(name)},
            **(options.get("client_options") or {}),
        }
        self._options = {name: value for name, value in options.items() if name != "client_options"}
        self._remedy = f". {_PROFILE_REMEDY}" if "aws_profile" in inherited else ""
        self._reader = self._store(STALL_SECONDS, retry_config={"max_retries": 0})
        self._writers: dict[int, Any] = {}

    def _store(self, stall_seconds: int, **options: Any) -> Any:
        client_options = {"read_timeout": f"{stall_seconds}s"} | self._client_options
        return self._library.from_url(self._root, client_options=client_options, **self._options | options)

    def _send(self, request: Callable[[], Result]) -> Result:
        if not _first_process:
            _first_process.append(os.getpid())
        elif _first_process[0] != os.getpid():
            raise RuntimeError(
                f"{self._operation}: obstore would hang here, since this process was forked from one that "
                "had used it. Start processes with multiprocessing's 'spawn' or 'forkserver' method"
            )
        try:
            return request()
        except (self._errors.BaseError, OSError, ValueError) as error:
            raise self._explained(error) from None

    def _explained(self, error: Exception) -> RequestError:
        text = str(error)
        # What a server answers may repeat the request's credentials, so only its error code is kept.
        cause = re.sub(r"(status code: \d+[^:]*):.*", r"\1", text.partition("\n")[0])
        status = int(found[1]) if (found := re.search(r"status code: (\d+)", cause)) else 0
        if detail := re.search(r"<Code>(\w+)</Code>" if status else _NETWORK_CAUSES, text):
            cause += f" ({detail[1].replace('TimedOut', 'timed out')})"
        if status in (401, 403) or "/latest/api/token" in cause:  # the last place to look for credentials
            cause += self._remedy
        may_pass = isinstance(error, self._errors.GenericError) and "redirect without" not in cause
        return RequestError(
            cause, 404 if isinstance(error, FileNotFoundError) else status, is_final=not may_pass
        )

    def get(
        self, address: Address, span: Span | None, sink: Sink | None = None
    ) -> tuple[ObjectVersion, memoryview | None]:
        try:
            response = self._send(
                lambda: self._reader.get(address.text, options={"range": span} if span else {})
            )
        except RequestError as error:
            if span and (error.status == 416 or _NO_RANGES.search(str(error))):
                return EMPTY_VERSION if error.status == 416 else UNKNOWN_VERSION, None
            raise
        version = _version_of(response.meta)
        if sink is None:
            return version, memoryview(self._send(response.bytes))
        blocks = response.stream(BLOCK_BYTES)
        while (block := self._send(lambda: next(blocks, None))) is not None:
            sink(block)
        return version, None

    def list(self, folder: str, is_deep: bool, advance: Callable[[int], object]) -> dict[str, ObjectVersion]:
        """The keys in a folder, or with `is_deep` under it."""

        def objects() -> Iterator[Any]:
            if is_deep:
                for page in self._reader.list(folder, chunk_size=1000):
                    advance(len(page))
                    yield from page
            else:
                yield from self._reader.list_with_delimiter(folder)["objects"]

        return self._send(lambda: {meta["path"]: _version_of(meta) for meta in objects()})

    def put(self, key: str, data: bytes) -> None:
        """obstore tries each part again by itself, so a failure is final."""
        part_bytes = max(BLOCK_BYTES, len(data) // _MOST_PARTS + 1)
        seconds = STALL_SECONDS + (1 << min(len(data), part_bytes).bit_length()) // _SLOWEST_UPLOAD
        if seconds not in self._writers:
            self._writers[seconds] = self._store(seconds)
        try:
            self._send(lambda: self._writers[seconds].put(key, data, chunk_size=part_bytes))
        except RequestError as error:
            error.is_final = True
            raise

    def delete(self, key: str) -> None:
        self._send(lambda: self._reader.delete(key))


def _version_of(meta: Mapping[str, Any]) -> ObjectVersion:
    modified = meta["last_modified"]  # 1970 stands for none
    return ObjectVersion.of(meta["size"], meta["e_tag"], modified.timestamp())
