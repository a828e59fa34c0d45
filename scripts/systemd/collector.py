"""A mock OTLP server on loopback. Saves each authorized request, decompressed, in the current directory."""
import gzip
import http.server
import itertools
import pathlib

numbers = itertools.count()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        is_authorized = self.headers["Authorization"] == "Bearer test"
        if is_authorized:
            pathlib.Path(f"request-{next(numbers)}").write_bytes(gzip.decompress(body))
        self.send_response(200 if is_authorized else 401)
        self.send_header("Content-Length", "0")
        self.end_headers()


http.server.HTTPServer(("127.0.0.1", 4318), Handler).serve_forever()
