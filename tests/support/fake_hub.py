"""A stand-in for the Hugging Face Hub on loopback, with as much of its API as the real client uses for us."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKENS = {"hf_writer": "write", "hf_reader": "read"}


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def do_GET(self):
        path, role = unquote(urlsplit(self.path).path), TOKENS.get(self.headers.get("Authorization", "")[7:])
        if path == "/api/whoami-v2" and role:
            account = {"name": "me", "orgs": [{"name": "lab"}], "auth": {"accessToken": {"role": role}}}
            return self.answer(account)
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/[^/]+/?(.*)", path)
        files = self.server.repos.get(match[1]) if match else None
        if files is None:
            return self.answer({"error": "Not found"}, 404 if match else 401, X_Error_Code="RepoNotFound")
        commit = digest(b"".join(files.values()))
        if match[2] == "revision":
            return self.answer({"id": match[1], "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        if match[2] == "tree":
            listing = [{"path": name, "size": len(data), "oid": digest(data)} for name, data in files.items()]
            return self.answer([entry | {"type": "file"} for entry in listing])
        return self.answer(files[match[3]], ETag=f'"{digest(files[match[3]])}"', X_Repo_Commit=commit)

    do_HEAD = do_GET

    def do_POST(self):
        path, body = urlsplit(self.path).path, self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/validate-yaml":
            return self.answer({})
        if path == "/api/repos/create":
            repo = "{organization}/{name}".format(**json.loads(body))
            self.server.repos.setdefault(repo, {})
            return self.answer({"url": f"{self.server.url}/{repo}"})
        repo, action = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(preupload|commit)/main", path).groups()
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self.answer({"files": [{"path": file["path"]} | modes for file in json.loads(body)["files"]]})
        if self.server.is_full:
            return self.answer({"error": "Storage limit reached"}, 403)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                self.server.repos[repo][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del self.server.repos[repo][line["value"]["path"]]
        return self.answer({"commitUrl": f"{self.server.url}/{repo}/commit/{digest(body)}", "commitOid": digest(body)})


def start():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.url, server.repos, server.is_full = f"http://127.0.0.1:{server.server_port}", {}, False
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
