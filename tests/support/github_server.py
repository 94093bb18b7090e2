"""GitHub's issue and comment endpoints on loopback, behaving as its REST documentation says."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

TOKEN = "ghs_0123456789abcdefSECRET"
ROOT = "/api/v3/repos/acme/compiler"
BOT = {"login": "github-actions[bot]", "type": "Bot"}


class FakeGitHub:
    """As an Enterprise Server, so that the API's root is not the host's."""

    def __init__(self):
        self.comments, self.issues, self.requests = {}, [], []
        self.faults = []
        """(method, status, headers, whether the request takes effect all the same), each used once."""
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _handler(self))
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.env = {"GITHUB_API_URL": f"{self.url}/api/v3", "GITHUB_TOKEN": TOKEN, "GITHUB_REPOSITORY": "acme/compiler"}
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def add_comment(self, number, body, user=BOT):
        serial = 1 + sum(map(len, self.comments.values()))
        comment = {"id": serial, "body": body, "user": user, "html_url": f"{self.url}/issues/{number}#comment-{serial}"}
        self.comments.setdefault(number, []).append(comment)
        return comment

    def _page(self, items, path, query):
        size, page = min(int(query.get("per_page", 30)), 100), int(query.get("page", 1))
        link = f'<{self.url}{path}?{urlencode(query | {"page": page + 1})}>; rel="next"'
        return 200, items[(page - 1) * size : page * size], {"Link": link} if page * size < len(items) else {}

    def answer(self, method, path, query, fields):
        if len(fields.get("body", "")) > 65_536 or len(fields.get("title", "")) > 256:
            return 422, {"message": "Validation Failed", "errors": [{"message": "body is too long"}]}, {}
        if thread := re.fullmatch(rf"{ROOT}/issues/(\d+)/comments", path):
            if method == "GET":
                return self._page(self.comments.get(int(thread[1]), []), path, query)
            return 201, self.add_comment(int(thread[1]), fields["body"]), {}
        if (edit := re.fullmatch(rf"{ROOT}/issues/comments/(\d+)", path)) and method == "PATCH":
            (comment,) = (each for thread in self.comments.values() for each in thread if each["id"] == int(edit[1]))
            comment["body"] = fields["body"]
            return 200, comment, {}
        if path == f"{ROOT}/issues":
            if method == "GET":
                return self._page(self.issues[::-1], path, query)
            number = len(self.issues) + 1
            self.issues.append(fields | {"number": number, "user": BOT, "html_url": f"{self.url}/issues/{number}"})
            return 201, self.issues[-1], {}
        if path == "/api/v3/user":
            return 403, {"message": "Resource not accessible by integration"}, {}
        return 404, {"message": "Not Found"}, {}


def _handler(github):
    class Handler(BaseHTTPRequestHandler):
        def _serve(self):
            url, content = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = self.command, url.path, dict(parse_qsl(url.query)), json.loads(content or "{}")
            github.requests.append(request[:2])
            if self.headers["Authorization"] != f"Bearer {TOKEN}":
                return 401, {"message": f"Bad credentials: {self.headers['Authorization']}"}, {}
            if github.faults and github.faults[0][0] == self.command:
                _, status, headers, takes_effect = github.faults.pop(0)
                if takes_effect:
                    github.answer(*request)
                return status, {"message": f"Fault {status}"}, headers
            return github.answer(*request)

        def do_GET(self):
            status, answer, headers = self._serve()
            content = json.dumps(answer).encode()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_PATCH = do_GET

        def log_message(self, *_):
            pass

    return Handler
