"""A stand-in for the Hugging Face Hub, on loopback. The `hub` fixture starts one."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "GET":
            return
        if self.server.stalled and self.path.endswith(self.server.stalled):
            self.wfile.write(body[: len(body) // 2])
            self.rfile.read()  # until the client has gone
        else:
            self.wfile.write(body)

    def do_GET(self):
        path, served = unquote(urlsplit(self.path).path), self.server.others
        repository = next((name for name in served if name in path), "me/tiny")
        files = served.get(repository, self.server.files)
        if self.server.refusal:
            return self.reply(
                self.server.refusal, {"error": "Some reason"}, Content_Type="application/json"
            )
        if "/gated" in path:
            return self.reply(403, X_Error_Code="GatedRepo")
        if repository not in path:
            return self.reply(404, X_Error_Code="RepoNotFound")
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()}
                for n, d in files.items()
            ]
            return self.reply(200, listing)
        if path.startswith("/api/"):
            return self.reply(200, {"id": repository, "sha": COMMIT})
        name = path.split("/", 5)[5]
        if name in self.server.broken:
            return self.reply(403)
        if self.command == "GET":
            self.server.fetched.append(f"{repository}/{name}" if repository in served else name)
        return self.reply(
            200,
            files[name],
            ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"',
            X_Repo_Commit=COMMIT,
        )

    do_HEAD = do_GET


def put_in_cache(cache, name, files, commit=COMMIT, branch="main"):
    """Lay out a repository as the Hub's client does. `files` maps each name to its bytes."""
    repository = cache / f"models--{name.replace('/', '--')}"
    snapshot = repository / "snapshots" / commit
    for folder in (snapshot, repository / "blobs", repository / "refs"):
        folder.mkdir(parents=True, exist_ok=True)
    (repository / "refs" / branch).write_text(commit)
    for file, data in files.items():
        blob = hashlib.sha1(data).hexdigest()
        (repository / "blobs" / blob).write_bytes(data)
        (snapshot / file).symlink_to(f"../../blobs/{blob}")
    return repository


def put_in_folder(folder, files):
    folder.mkdir(parents=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder
