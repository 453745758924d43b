"""A private registry with one small image under every name, on loopback's port 80.

As a program: `python registry.py PASSWORD`, in a jail's network. Its user is AWS, as ECR's is.
"""

import base64
import gzip
import hashlib
import io
import json
import sys
import tarfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_KIND = "application/vnd.docker"
_MANIFEST = f"{_KIND}.distribution.manifest.v2+json"


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _image():
    """Its manifest and its blobs, by the last part of their addresses."""
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("empty"))
    rootfs = {"type": "layers", "diff_ids": [_digest(layer.getvalue())]}
    config = json.dumps({"architecture": "amd64", "os": "linux", "rootfs": rootfs}).encode()
    packed = gzip.compress(layer.getvalue())

    def part(kind, data):
        return {"mediaType": f"{_KIND}.{kind}", "size": len(data), "digest": _digest(data)}

    parts = {"config": part("container.image.v1+json", config)}
    parts["layers"] = [part("image.rootfs.diff.tar.gzip", packed)]
    manifest = json.dumps({"schemaVersion": 2, "mediaType": _MANIFEST, **parts}).encode()
    return {"": b"{}", "v1": manifest, **{_digest(d): d for d in (manifest, config, packed)}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body, status = self.server.files.get(self.path.rpartition("/")[2]), 200
        if self.headers["Authorization"] != self.server.login:
            body, status = b'{"errors": [{"code": "UNAUTHORIZED"}]}', 401
        elif body is None:
            body, status = b'{"errors": [{"code": "MANIFEST_UNKNOWN"}]}', 404
        self.send_response(status)
        self.send_header("WWW-Authenticate", 'Basic realm="registry"')
        self.send_header("Content-Type", _MANIFEST if status == 200 else "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Docker-Content-Digest", _digest(body))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 80), _Handler)
    server.files = _image()
    server.login = "Basic " + base64.b64encode(f"AWS:{sys.argv[1]}".encode()).decode()
    print("up", flush=True)
    server.serve_forever()
