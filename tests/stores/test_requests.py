"""Servers as they really are: redirects, rate limits, stalls, proxies, and settings in the environment."""

import email.utils
import shutil
import ssl
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import aiotensor as at
from aiotensor.stores import cloud
from aiotensor.stores.paths import as_location
from aiotensor.stores.web import WebClient
from tests.files import servers
from tests.files.servers import RETRIES, assert_tells_no_secret


def url_of(text, options=None):
    return as_location("load", text, options)


def with_pauses_noted(url):
    pauses = []
    url.session.given_up.wait = pauses.append
    return url, pauses


@pytest.mark.parametrize(
    "text",
    [
        "https://bucket.s3.us-east-1.amazonaws.com/a.npy?X-Amz-Signature=dummy",
        "https://account.r2.cloudflarestorage.com/bucket/a.npy?X-Amz-Signature=dummy",
        "https://account.blob.core.windows.net/container/a.npy?sv=1&sig=dummy",
    ],
)
def test_a_presigned_url_gets_the_plain_client(text):
    url = url_of(text)
    assert type(url.session.connect(url)[0]) is WebClient  # which sends nothing
    assert url._address.text == text


def test_a_url_is_sent_as_it_is_written(web):
    web.files["/a b+c%"] = b"data"
    assert url_of(f"{web.url}/a%20b+c%25?k=%2f+%2F&list[]=|").get()[1] == b"data"
    assert web.requests == [("/a%20b+c%25?k=%2f+%2F&list[]=|", None)]


def test_credentials_beside_a_web_url_are_refused(web):
    with pytest.raises(ValueError, match="give an s3://") as caught:
        url_of(f"{web.url}/a", servers.s3_options(web.server_port)).get()
    assert_tells_no_secret(caught.value, web.url)


def test_a_connection_serves_many_requests_and_is_replaced_once_it_is_closed(web):
    web.files["/a"], peers = b"data", []
    web.before = lambda request: peers.append(request.connection)
    url, pauses = with_pauses_noted(url_of(f"{web.url}/a"))
    assert [url.get((0, 2))[1], url.get()[1]] == [b"da", b"data"]
    assert peers[0] is peers[1]
    peers[0].shutdown(2)
    assert url.get()[1] == b"data" and not pauses


async def test_a_body_of_unknown_length_is_read_to_its_end(rt, web):
    web.files["/a.safetensors"] = await at.dumps({"w": np.arange(4)})
    web.takes_ranges = web.sends_lengths = False
    assert (await at.load(rt, f"{web.url}/a.safetensors", framework="numpy"))["w"].tolist() == [0, 1, 2, 3]
    web.before = lambda request: "cut"
    with pytest.raises(OSError, match="cut short"):
        await at.load(rt, f"{web.url}/a.safetensors", storage_options=RETRIES)


def test_a_redirect_is_followed_once_and_again_when_it_has_expired(web):
    with servers.WebServer() as cdn:
        cdn.files["/blob"], valid, passed_on = b"0123456789", [1], []
        web.before = lambda request: (
            request.headers["Authorization"] == "Bearer dummy"
            and (302, {"Location": f"{cdn.url}/blob?signature={valid[0]}"})
        )

        def check(request):
            passed_on.append(request.headers["Authorization"])
            return None if request.path.endswith(f"={valid[0]}") else 403

        cdn.before = check
        options = {"client_options": {"default_headers": {"Authorization": "Bearer dummy"}}}
        url = url_of(f"{web.url}/resolve/a", options)
        version = url.version()
        assert [bytes(url.read(version, at, at + 2)) for at in (2, 4)] == [b"23", b"45"]
        assert len(web.requests) == 1
        valid[0] = 2
        assert [bytes(url.read(version, at, at + 2)) for at in (6, 8)] == [b"67", b"89"]
        assert len(web.requests) == 2 and set(passed_on) == {None}


@pytest.mark.parametrize(("place", "cause"), [("/a", "more than 10 times"), ("file:///a", "not https")])
def test_a_redirect_that_leads_nowhere_is_an_error(web, place, cause):
    web.before = lambda request: (302, {"Location": place})
    with pytest.raises(OSError, match=cause):
        url_of(f"{web.url}/a").get()


@pytest.mark.parametrize("as_date", [False, True])
def test_a_rate_limit_is_waited_out(web, as_date, logged):
    wait = email.utils.formatdate(time.time() + 200, usegmt=True) if as_date else "200"
    web.files["/a"] = b"data"
    web.before = lambda request: (429, {"Retry-After": wait}) if len(web.requests) == 1 else None
    url, pauses = with_pauses_noted(url_of(f"{web.url}/a?signature=dummy"))
    assert url.get()[1] == b"data"
    assert len(pauses) == 1 and 140 < pauses[0] < 201
    message = logged.pop().getMessage()
    assert "429" in message and "dummy" not in message


def test_a_rate_limit_of_hours_is_an_error_at_once(web):
    web.before = lambda request: (429, {"Retry-After": "7200"})
    with pytest.raises(OSError, match="429 Too Many Requests, and asks for a wait of 7200 s"):
        url_of(f"{web.url}/a").get()


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_the_pauses_grow_and_then_the_cause_is_raised(web, s3_like, scheme, status, logged):
    web.before = lambda request: status
    del s3_like["retry_config"]
    given = ("s3://models/a", s3_like) if scheme == "s3" else (f"{web.url}/a?signature=dummy",)
    url, pauses = with_pauses_noted(url_of(*given))
    with pytest.raises(OSError, match=rf"{status}.*\(tried 11 times\)") as caught:
        url.get()
    assert_tells_no_secret(caught.value, url.name)
    assert len(web.requests) == 11 and pauses[:8] == sorted(pauses[:8]) and 25 < sum(pauses) < 60
    logged.clear()


def test_an_address_that_has_never_answered_fails_soon(web):
    web.before = lambda request: request.connection.shutdown(2)
    url, pauses = with_pauses_noted(url_of(f"{web.url}/a"))
    with pytest.raises(OSError, match="tried 4 times"):
        url.get()
    assert sum(pauses) < 1


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_stall_is_tried_again_and_then_an_error(web, s3_like, scheme):
    released = threading.Event()
    web.before = lambda request: released.wait(30) and None
    options = RETRIES | {"client_options": {"read_timeout": "30ms"}}
    url = url_of("s3://models/a", s3_like | options) if scheme == "s3" else url_of(f"{web.url}/a", options)
    with pytest.raises(OSError, match=r"timed out.*\(tried 3 times\)"):
        url.get()
    released.set()


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_https_checks_the_certificate(web, tmp_path):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out certificate "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    web.get_request = lambda: (context.wrap_socket(web.socket.accept()[0], server_side=True), None)
    web.files["/a"], text = b"data", f"https://127.0.0.1:{web.server_port}/a"
    with pytest.raises(OSError, match="certificate verify failed"):
        url_of(text).get()
    trusting = {"client_options": {"root_certificate": (tmp_path / "certificate").read_text()}}
    assert url_of(text, trusting).get()[1] == b"data"
    web.before = lambda request: (302, {"Location": f"{web.url}/a"})
    with pytest.raises(OSError, match="redirects to a URL that is not https"):
        url_of(text, trusting).get()


def test_the_environment_s_proxy_is_used_unless_it_is_excluded(web, monkeypatch):
    with servers.WebServer() as proxy:
        web.files["/a"], proxy.files[f"{web.url}/a"] = b"direct", b"by proxy"
        monkeypatch.setenv("http_proxy", proxy.url)
        assert url_of(f"{web.url}/a").get()[1] == b"by proxy"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert url_of(f"{web.url}/a").get()[1] == b"direct"


def test_the_environment_s_settings_count_and_the_options_win(web, s3_like, monkeypatch):
    web.files["/models/a"], agents = b"data", []
    web.before = lambda request: agents.append(request.headers["User-Agent"])
    for name in ("endpoint", "access_key_id", "secret_access_key", "region"):
        monkeypatch.setenv(f"AWS_{name.upper()}", s3_like[name])
    monkeypatch.setenv("AWS_USER_AGENT", "environment")
    for options in (
        None,
        {"client_options": {"timeout": "1h"}},
        {"client_options": {"user_agent": "option"}},
    ):
        assert url_of("s3://models/a", options).get()[1] == b"data"
    assert agents == ["environment", "environment", "option"]
    monkeypatch.setenv("AWS_ALLOW_HTTP", "false")
    with pytest.raises(OSError, match="builder error"):
        url_of("s3://models/a", RETRIES).get()


def test_a_refusal_says_how_to_use_a_profile(web, s3_like, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "work")
    web.before = lambda request: 403
    with pytest.raises(PermissionError, match="does not read AWS_PROFILE.*export-credentials"):
        url_of("s3://models/a", s3_like).get()


def test_an_upload_may_take_longer_than_a_stall(web, s3_like, monkeypatch):
    monkeypatch.setattr(cloud, "STALL_SECONDS", 0)
    web.before = lambda request: (200, {"ETag": '"1"'})
    url_of("s3://models/a", s3_like).pending_write(bytes(1 << 20)).flush()


async def test_a_folder_is_loaded_without_the_right_to_list(rt, web, s3_like, tmp_path):
    await at.save(tmp_path, {"w": np.arange(3)}, max_shard_size=100)
    web.files = {f"/models/run/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
    web.before = lambda request: None if request.path in web.files else 403
    loaded = await at.load(rt, "s3://models/run", storage_options=s3_like, framework="numpy")
    assert loaded["w"].tolist() == [0, 1, 2]
    with pytest.raises(PermissionError):
        await at.load(rt, "s3://models/other/", storage_options=s3_like)


def test_a_forked_child_is_told_rather_than_left_to_hang(web, s3_like):
    web.files["/models/a"] = b"data"
    program = f"""
import datetime, os
from aiotensor.stores.paths import as_location
urls = as_location("load", "{web.url}/models/a", None), as_location("load", "s3://models/a", {s3_like!r})
for url in urls:
    url.get()
if os.fork():
    os.wait()
else:
    for url in urls:
        print(bytes(url.get()[1]), flush=True)
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert ran.stdout == "b'data'\n" and "'spawn'" in ran.stderr
