"""Fetching, from loopback servers and moto."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import boto3
import pytest
from moto.server import ThreadedMotoServer
from yarl import URL

from mainstay.container.config import values
from mainstay.handler.errors import Invalid, PastDeadline
from mainstay.handler.input.images import limits
from mainstay.handler.input.images.allowlist import Allowlist
from mainstay.handler.input.images.loader import ImageLoader
from tests.handler.input.images.files import data_url, load, picture, saved

SECRET = "hunter2"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        url = urlsplit(self.path)
        query = parse_qs(url.query)
        if url.path == "/to":
            self.head(302, {"Location": query.get("url", [self.path])[0]})
        elif url.path == "/announced":
            self.head(200, {"Content-Length": limits.MAX_FETCHED_IMAGE_BYTES + 1})
        elif url.path == "/cut":
            self.head(200, {"Content-Length": 1000})
        elif url.path == "/zeros":
            self.head(200)
            with suppress(OSError):
                self.wfile.write(bytes(int(query["bytes"][0])))
        elif url.path == "/trickle":
            self.head(200)
            with suppress(OSError):
                while not self.server.closing.wait(0.02):
                    self.wfile.write(b"0")
        elif url.path.startswith("/far/") and "eu-west-1" not in url.query:  # as S3 answers for another region
            self.head(301, {"x-amz-bucket-region": "eu-west-1"})
        elif url.path.endswith(("/red", "/blue")):
            self.head(200, {"Content-Type": "text/plain"})
            self.wfile.write(saved(picture(url.path.rpartition("/")[2])))
        else:
            self.head(404)

    def head(self, status, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.closing = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


listed = pytest.fixture(host, name="listed")
other = pytest.fixture(host, name="other")


@pytest.fixture
def aws(monkeypatch, tmp_path):
    for name in ("AWS_PROFILE", "AWS_ENDPOINT_URL_S3", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "none"))
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return lambda url: monkeypatch.setenv("AWS_ENDPOINT_URL", url)


def colours(images):
    return [image.getpixel((0, 0)) for image in images]


def refusal(*urls, allowed):
    with pytest.raises(Invalid) as caught:
        load(*urls, loader=ImageLoader(allowed))
    assert SECRET not in f"{caught.value} {caught.value.logged}"
    return str(caught.value)


def test_images_come_in_order_through_redirects_within_the_list(listed, other):
    urls = [f"{listed.url}/to?url={other.url}/blue", data_url(saved(picture("lime"))), f"{listed.url}/to?url=red"]
    loader = ImageLoader([listed.url, other.url.removeprefix("http://")])
    assert colours(load(*urls, loader=loader)) == [(0, 0, 255), (0, 255, 0), (255, 0, 0)]


def test_nothing_reaches_a_host_that_is_not_listed(listed, other):
    url = f"{other.url}/red?key={SECRET}"
    assert "list its host in MAINSTAY_IMAGE_SOURCES" in refusal(url, allowed=None)
    assert "does not list" in refusal(f"{listed.url}/red", url, allowed=[listed.url])
    assert "does not list" in refusal(url.replace("//", listed.url[5:] + "@"), allowed=[listed.url])
    assert listed.paths == []
    for target in (url, url.removeprefix("http:"), f"file://{__file__}", "s3://photos/red"):
        assert "redirects to a host" in refusal(f"{listed.url}/to?url={target}", allowed=[listed.url, "s3://photos"])
    assert other.paths == []


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["/missing?"], "its host answered 404"),
        (["/to?"], "redirects more than 5 times"),
        (["/to?url=http://["], "could not be fetched"),
        (["/cut?"], "could not be fetched: ClientPayloadError"),
        (["/announced?"], "up to 1000 bytes. Given: 1001"),
        (["/zeros?bytes=1001"], "up to 1000 bytes"),
        (["/zeros?bytes=1000"], "is not a PNG"),
        (["/zeros?bytes=1000"] * 3, "past the 2500 bytes"),
    ],
)
def test_a_failed_fetch_names_its_cause_and_no_secret(listed, monkeypatch, paths, cause):
    monkeypatch.setattr(limits, "MAX_FETCHED_IMAGE_BYTES", 1000)
    monkeypatch.setattr(limits, "MAX_FETCHED_BYTES", 2500)
    with_password = listed.url.replace("//", f"//me:{SECRET}@")
    assert cause in refusal(*(f"{with_password}{path}&key={SECRET}" for path in paths), allowed=[listed.url])


def test_a_trickle_ends_at_the_time_limit_or_the_deadline(listed, monkeypatch):
    def past_deadline():
        if listed.paths:
            raise PastDeadline("late")

    with pytest.raises(PastDeadline):
        load(f"{listed.url}/trickle", loader=ImageLoader([listed.url]), should_abort=past_deadline)
    monkeypatch.setattr(limits, "MAX_FETCH_SECONDS", 0.2)
    assert "not fetched within 0.2 s" in refusal(f"{listed.url}/trickle", allowed=[listed.url])


@pytest.mark.slow
def test_objects_come_from_the_listed_folder_only(aws):
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    try:
        aws("http://{}:{}".format(*server.get_host_and_port()))
        s3 = boto3.Session().client("s3")
        s3.create_bucket(Bucket="photos")
        for key in ("open/a b+é#1.png", "opener/a.png"):
            s3.put_object(Bucket="photos", Key=key, Body=saved(picture()))
        allowed = ["s3://photos/open"]
        assert colours(load("s3://photos/open/a b+é#1.png", loader=ImageLoader(allowed))) == [(255, 0, 0)]
        assert "answered 404" in refusal(f"s3://photos/open/{SECRET}", allowed=allowed)
        for key in ("opener/a.png", "open/../opener/a.png"):
            assert "does not list" in refusal(f"s3://photos/{key}", allowed=allowed)
    finally:
        server.stop()


def test_a_bucket_s_region_is_learned_once(aws, listed):
    aws(listed.url)
    loader = ImageLoader(["s3://far"])
    assert [colours(load("s3://far/red", loader=loader)) for _ in range(2)] == [[(255, 0, 0)]] * 2
    assert len(listed.paths) == 3


@pytest.mark.parametrize(
    ("setting", "allowed", "refused"),
    [
        (
            "A.test",
            "http://a.test/x HTTPS://A.TEST:443/x",
            "http://a.test:81 http://b.a.test http://a.test.b ftp://a.test",
        ),
        ("https://a.test/", "https://a.test/x", "http://a.test/x https://a.test@b.test https://b.test/a.test"),
        ("*.a.test", "https://b.a.test https://c.b.a.test", "https://a.test https://ba.test https://b.test#.a.test"),
        ("*.a.test", "http://b_1-é.a.test", "http://b.test\0.a.test http://[::1%.a.test] http://b.test\1.a.test"),
        ("a.test:81, [::1]:82", "http://a.test:81 http://[::1]:82", "http://a.test http://a.test:82"),
        ("https://a.test:443", "https://a.test", "http://a.test:443"),
    ],
)
def test_what_an_entry_allows(setting, allowed, refused):
    allowlist = Allowlist(values.image_sources(setting))
    assert [url for url in f"{allowed} {refused}".split() if allowlist.has_url(URL(url))] == allowed.split()


@pytest.mark.parametrize("setting", ["*", ",", "https://a.test/folder", "file:///srv", "s3://", "s3://b/*", "a:70000"])
def test_an_entry_that_could_be_misread_is_refused(setting):
    with pytest.raises(ValueError, match="hosts or buckets"):
        values.image_sources(setting)
