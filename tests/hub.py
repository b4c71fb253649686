"""A stand-in for the download sources, on loopback."""

import contextlib
import dataclasses
import hashlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feddg_bench.data.remotes import REMOTES


def parquet_of(files, names=True):
    classes = sorted({file.parent.name for file in files})
    rows = [
        {
            "image": {"bytes": f.read_bytes(), "path": f.name},
            "domain": f.parts[-3],
            "label": classes.index(f.parent.name),
        }
        for f in files
    ]
    metadata = (
        {"huggingface": json.dumps({"info": {"features": {"label": {"names": classes}}}})} if names else {}
    )
    content = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows).replace_schema_metadata(metadata), content, row_group_size=100)
    return content.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append((self.path, self.headers["Range"]))
        hub.tokens[self.path] = self.headers["Authorization"]
        content, status = hub.files.get(self.path), 200
        if hub.statuses:
            content, status = b"Later", hub.statuses.pop(0)
        elif content is None or hub.fault == "forbidden":
            content, status = b"No", 404 if content is None else 403
        elif hub.fault == "page":
            content = b"<html>Please sign in</html>"
        elif hub.fault == "half":
            content = content[: len(content) // 2]
        elif self.headers["Range"]:
            content, status = content[int(self.headers["Range"][6:-1]) :], 206
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        if status == 206:
            total = len(hub.files[self.path])
            self.send_header("Content-Range", f"bytes {total - len(content)}-{total - 1}/{total}")
        self.end_headers()
        if hub.fault == "drop":
            content, hub.fault = content[: len(content) // 2], "forbidden"
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(name, shards, lists=(), card=None):
    real = REMOTES[name]
    with _server() as (hub, address, patch):
        base = f"/datasets/{real.repository}/resolve/{real.revision}"
        shards, lists = (
            dict(zip(real.files, shards, strict=True)),
            {file.name: file.read_bytes() for file in lists},
        )
        hub.files = {f"{base}/{n}": data for n, data in (shards | {"README.md": card}).items()}
        hub.files |= {f"/lists/{n}": data for n, data in lists.items()}
        sums = [
            {n: hashlib.sha256(data).hexdigest() for n, data in group.items()} for group in (shards, lists)
        ]
        size = sum(map(len, shards.values()))
        patch.setitem(
            REMOTES,
            name,
            dataclasses.replace(real, files=sums[0], lists=sums[1], lists_url=f"{address}/lists", size=size),
        )
        yield hub


@contextlib.contextmanager
def serving_archive(name, content, **pins):
    with _server() as (hub, address, patch):
        hub.files = {"/archive.zip": content}
        patch.setitem(REMOTES, name, dataclasses.replace(REMOTES[name], url=f"{address}/archive.zip", **pins))
        yield hub


@contextlib.contextmanager
def _server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub, pytest.MonkeyPatch.context() as patch:
        address = f"http://127.0.0.1:{hub.server_port}"
        hub.requests, hub.fault, hub.statuses, hub.tokens = [], None, [], {}
        patch.setattr("huggingface_hub.constants.ENDPOINT", address)
        patch.setattr(
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE",
            address + "/{repo_id}/resolve/{revision}/{filename}",
        )
        patch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 4096)
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        patch.setattr("huggingface_hub.file_download.logger.disabled", True)
        patch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub, address, patch
        finally:
            hub.shutdown()
