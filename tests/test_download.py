"""Test downloads against a loopback server that can truncate responses and ignore ranges."""

import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from test_data import write_coco

import interp
from interp.cli.main import main
from interp.data import download


class RangeRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        server.requests.append((self.path, start))
        content = server.files[self.path][start if server.supports_ranges else 0 :]
        self.send_response(206 if server.supports_ranges else 200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: server.max_response_bytes])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    (source := tmp_path / "source").mkdir()
    write_coco(source)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), RangeRequestHandler) as server:
        server.files, server.requests = {}, []
        server.max_response_bytes, server.supports_ranges = None, True
        server.url, remote_files = f"http://127.0.0.1:{server.server_port}", []
        for directory in ("annotations", "val2014"):
            with zipfile.ZipFile(file := io.BytesIO(), "w") as zip_file:
                for path in (source / directory).iterdir():
                    zip_file.write(path, path.relative_to(source))
            server.files[f"/{directory}.zip"] = content = file.getvalue()
            sha256 = hashlib.sha256(content).hexdigest()
            remote_files.append(download.RemoteFile(f"{directory}.zip", len(content), sha256))
        monkeypatch.setitem(download.COCO_FILES, "val2014", remote_files)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_interrupted_download_resumes_at_its_offset(server, tmp_path, supports_ranges):
    server.max_response_bytes, server.supports_ranges = 300, supports_ranges
    with pytest.raises(OSError, match="again to resume"):
        interp.download_coco(tmp_path / "coco", url=server.url)
    server.max_response_bytes = None
    assert main(["download", "coco", str(tmp_path / "coco"), "--url", server.url]) == 0
    assert server.requests == [
        ("/annotations.zip", 0),
        ("/annotations.zip", 300),
        ("/val2014.zip", 0),
    ]
    assert [image.path.is_file() for image in interp.load_coco(tmp_path / "coco")] == [True] * 6
    assert not list((tmp_path / "coco").glob("*.zip*"))


def test_archive_with_a_wrong_checksum_is_not_extracted(server, tmp_path):
    server.files["/annotations.zip"] = server.files["/annotations.zip"][::-1]
    with pytest.raises(OSError, match="wrong SHA-256 checksum"):
        interp.download_coco(tmp_path / "coco", url=server.url)
    assert not list((tmp_path / "coco").glob("annotations*"))


def test_official_pope_files_match_their_checksums(server, data, tmp_path):
    server.files = {f"/{x.name}": x.read_bytes() for x in (data / "pope/questions").iterdir()}
    directory = interp.download_pope(tmp_path / "pope", url=server.url)
    assert list(map(len, interp.read_subsets(directory).values())) == [3000] * 3


def test_existing_file_with_other_content_is_not_replaced(server, tmp_path):
    (tmp_path / "coco_pope_random.json").write_text("edited questions")
    with pytest.raises(ValueError, match="Move it, and retry"):
        interp.download_pope(tmp_path, url=server.url)


@pytest.mark.parametrize("image_directory", ["val2014", "images/val2014", "images", "."])
def test_existing_dataset_is_neither_downloaded_nor_written(server, tmp_path, image_directory):
    (root := tmp_path / "coco").mkdir()
    write_coco(root, directory=image_directory)
    expected_paths = sorted(root.rglob("*"))
    assert main(["download", "coco", str(root), "--url", server.url]) == 0
    assert server.requests == []
    assert sorted(root.rglob("*")) == expected_paths


@pytest.mark.parametrize(
    ("deleted_file", "expected_archive"),
    [
        ("annotations/captions_val2014.json", "/annotations.zip"),
        ("val2014/COCO_val2014_000000000003.jpg", "/val2014.zip"),
    ],
)
def test_only_the_archive_of_a_missing_file_is_downloaded(
    server, tmp_path, deleted_file, expected_archive
):
    root = interp.download_coco(tmp_path / "coco", url=server.url)
    (root / deleted_file).unlink()
    server.requests.clear()
    interp.download_coco(root, url=server.url)
    assert server.requests == [(expected_archive, 0)]
    assert (root / deleted_file).is_file()
