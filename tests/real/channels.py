"""conda channels of tiny packages, served under their real names in a network namespace.

Run as a program, this is the HTTPS server. It listens on the namespace's loopback alone.
"""

import hashlib
import io
import json
import ssl
import sys
import tarfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

AWS, ANACONDA = "aws-ml-conda.s3.us-west-2.amazonaws.com", "conda.example"


def write_channel(folder, packages):
    """Each package is a name, a version, a build string and its dependencies. It holds one file."""
    records = {}
    (folder / "linux-64").mkdir(parents=True)
    for name, version, build, *depends in packages:
        index = {"name": name, "version": version, "build": build, "build_number": 0}
        index |= {"depends": depends, "subdir": "linux-64"}
        files = {
            "info/index.json": json.dumps(index),
            "info/files": f"share/{name}\n",
            f"share/{name}": folder.name,
        }
        path = folder / f"linux-64/{name}-{version}-{build}.tar.bz2"
        with tarfile.open(path, "w:bz2") as archive:
            for member, text in files.items():
                info = tarfile.TarInfo(member)
                info.size = len(text)
                archive.addfile(info, io.BytesIO(text.encode()))
        data = path.read_bytes()
        records[path.name] = index | {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    for subdir, listed in (("linux-64", records), ("linux-aarch64", {}), ("noarch", {})):
        (folder / subdir).mkdir(exist_ok=True)
        repodata = {"info": {"subdir": subdir}, "packages": listed, "packages.conda": {}}
        (folder / subdir / "repodata.json").write_text(json.dumps(repodata))


class _Handler(SimpleHTTPRequestHandler):
    """Serves the folder named after the host. The file `denied` lists the URLs that get a 403."""

    def translate_path(self, path):
        return super().translate_path(f"/{self.headers['Host']}{path}")

    def send_head(self):
        url = self.headers["Host"] + self.path
        if any(part in url for part in Path("denied").read_text().split()):
            return self.send_error(403)
        return super().send_head()


if __name__ == "__main__":
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("certificate.pem", "key.pem")
    with ThreadingHTTPServer(("127.0.0.1", 443), _Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        Path(sys.argv[1]).touch()
        server.serve_forever()
