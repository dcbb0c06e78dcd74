"""A web server, an SFTP server and a stand-in for Azure Blob Storage, each on a loopback port."""

import base64
import hashlib
import os
import re
import socket
import socketserver
import threading
from contextlib import contextmanager
from functools import wraps
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import paramiko

PASSWORD = "hunter2"
DATE = "Thu, 01 Jan 2026 00:00:00 GMT"


@contextmanager
def serving(kind, handler, **settings):
    with kind(("127.0.0.1", 0), handler) as server:
        vars(server).update(settings, daemon_threads=True, port=server.server_address[1])
        server.handle_error = lambda *_: None  # Clients hang up.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def before_write(operation):
    """Tests replace this. If it raises an OSError, the server refuses the request."""


class _Replies:
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def reply_range(self, body, wanted, headers=()):
        first, last = map(int, re.findall(r"\d+", wanted))
        part = body[first : last + 1]
        span = f"bytes {first}-{first + len(part) - 1}/{len(body)}"
        self.reply(206 if part else 416, part, {"Content-Range": span, **dict(headers)})


def web(root):
    """`query` is a signature to demand. `style` is ranges, whole, no length, or cut."""
    return serving(ThreadingHTTPServer, _Web, root=root, query="", style="ranges", ranges=[])


class _Web(_Replies, SimpleHTTPRequestHandler):
    def __init__(self, request, address, server):
        super().__init__(request, address, server, directory=server.root)

    def do_HEAD(self):
        self.reply(403)  # As for a URL that was signed for GET.

    def do_GET(self):
        server, file = self.server, Path(self.translate_path(self.path))
        if urlsplit(self.path).query != server.query:
            return self.reply(403)
        if not file.is_file() or self.path.endswith("/"):
            return super().do_GET()
        body, wanted = file.read_bytes(), self.headers["Range"]
        server.ranges.append(wanted)
        if wanted and server.style == "ranges":
            return self.reply_range(body, wanted)
        length = None if server.style == "no length" else len(body)
        sent = body[: body.index(b"\n") + 1] if server.style == "cut" else body
        return self.reply(200, sent, {"Content-Length": length})


@contextmanager
def sftp():
    """Serves this machine's paths. Listing a folder named `forbidden` is denied."""
    key = paramiko.ECDSAKey.generate()
    state = {"key": key, "connections": [], "written": [], "has_links": True}
    with serving(socketserver.ThreadingTCPServer, _Ssh, **state) as ssh:
        yield ssh
        for connection in ssh.connections:
            connection.close()


class _Ssh(socketserver.BaseRequestHandler, paramiko.ServerInterface):
    def handle(self):
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        transport = paramiko.Transport(self.request)
        self.server.connections.append(transport)
        transport.add_server_key(self.server.key)
        transport.set_subsystem_handler("sftp", _WithLinks, _Files)
        transport.start_server(server=self)
        transport.join()

    def check_auth_password(self, username, password):
        return paramiko.AUTH_SUCCESSFUL if password == PASSWORD else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, number):
        return paramiko.OPEN_SUCCEEDED


def _status(function):
    @wraps(function)
    def answer(self, *arguments):
        try:
            result = function(self, *arguments)
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)
        return paramiko.SFTP_OK if result is None else result

    return answer


def _writing(function):
    def write(self, *paths):
        before_write(f"sftp.{function.__name__} {paths[-1]}")
        function(*paths)

    return _status(write)


class _WithLinks(paramiko.SFTPServer):
    """Adds OpenSSH's extension for hard links."""

    def _process(self, kind, number, message):
        rest = paramiko.Message(message.get_remainder())
        if kind != paramiko.sftp.CMD_EXTENDED or rest.get_text() != "hardlink@openssh.com":
            return super()._process(kind, number, message)
        if not self.get_server().server.has_links:
            return self._send_status(number, paramiko.SFTP_OP_UNSUPPORTED)
        return self._send_status(number, _writing(os.link)(self, rest.get_text(), rest.get_text()))


class _Files(paramiko.SFTPServerInterface):
    def __init__(self, ssh):
        self.written = ssh.server.written

    stat = _status(lambda self, path: paramiko.SFTPAttributes.from_stat(os.stat(path)))
    rmdir, remove, posix_rename = map(_writing, (os.rmdir, os.remove, os.replace))

    def mkdir(self, path, attributes):
        return _writing(os.mkdir)(self, path)

    @_status
    def list_folder(self, path):
        if path.endswith("/forbidden"):
            return paramiko.SFTP_PERMISSION_DENIED
        return [paramiko.SFTPAttributes.from_stat(p.lstat(), p.name) for p in Path(path).iterdir()]

    @_status
    def open(self, path, flags, attributes):
        handle, writes = paramiko.SFTPHandle(flags), flags & os.O_WRONLY
        if writes:
            before_write(f"sftp.open {path}")
            self.written.append(path)
        file = handle.readfile = handle.writefile = open(path, "wb" if writes else "rb")  # noqa: SIM115
        handle.stat = lambda: paramiko.SFTPAttributes.from_stat(os.fstat(file.fileno()))
        handle.chattr = lambda given: os.chmod(path, given.st_mode) or paramiko.SFTP_OK
        return handle


@contextmanager
def azure():
    """One container, `box`. A copy is pending when first asked about, then has `copies_end`."""
    state = {"blobs": {}, "blocks": {}, "copies": {}, "copies_end": "success", "refusals": {}}
    with serving(ThreadingHTTPServer, _Azure, **state) as server:
        key = base64.b64encode(PASSWORD.encode()).decode()
        endpoint = f"BlobEndpoint=http://127.0.0.1:{server.port}/account"
        server.options = {"connection_string": f"AccountName=account;AccountKey={key};{endpoint}"}
        yield server


class _Azure(_Replies, BaseHTTPRequestHandler):
    def serve(self):
        url, server = urlsplit(self.path), self.server
        query = dict(parse_qsl(url.query))
        container, _, name = unquote(url.path).removeprefix("/account/").partition("/")
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if refusal := server.refusals.get(self.command):
            return self.refuse(*refusal)
        if self.command in ("PUT", "DELETE") and query.get("comp") != "block":
            try:
                verb = "COPY" if self.headers["x-ms-copy-source"] else self.command
                before_write(f"azure.{verb} {name}")
            except OSError:
                return self.refuse(400, "Killed")
        if container != "box":
            return self.refuse(404, "ContainerNotFound")
        if not name:
            return self.list_blobs(query.get("prefix", ""), query.get("delimiter"))
        if self.command == "PUT":
            return self.put(name, query, body)
        if name not in server.blobs:
            return self.refuse(404, "BlobNotFound")
        if self.command == "DELETE":
            del server.blobs[name]
            return self.reply(202)
        headers = {"x-ms-copy-status": self.advance_copy(name), "x-ms-blob-type": "BlockBlob"}
        headers |= {"ETag": self.etag(name), "Last-Modified": DATE}
        if wanted := self.headers["x-ms-range"]:
            return self.reply_range(server.blobs[name], wanted, headers)
        return self.reply(200, server.blobs[name], headers)

    do_GET = do_HEAD = do_PUT = do_DELETE = serve

    def refuse(self, status, code):
        self.reply(status, headers={"x-ms-error-code": code})

    def etag(self, name):
        return f'"{hashlib.sha1(self.server.blobs[name]).hexdigest()}"'

    def put(self, name, query, body):
        server = self.server
        if source := self.headers["x-ms-copy-source"]:
            if (source := unquote(source).partition("/box/")[2]) not in server.blobs:
                return self.refuse(404, "CannotVerifyCopySource")
            server.blobs[name] = b""
            server.copies[name] = [source, "pending"]
            return self.reply(202, headers={"x-ms-copy-status": "pending"})
        if query.get("comp") == "block":
            server.blocks[name, query["blockid"]] = body
        elif query.get("comp") == "blocklist":
            blocks = re.findall(r"<Latest>(.*?)</Latest>", body.decode())
            server.blobs[name] = b"".join(server.blocks[name, block] for block in blocks)
        else:
            server.blobs[name] = body
        return self.reply(201)

    def advance_copy(self, name):
        server = self.server
        if not (copy := server.copies.get(name)):
            return None
        if len(copy) > 1:
            return copy.pop()
        if server.copies_end != "success" or copy[0] not in server.blobs:
            return "failed"
        server.blobs[name] = server.blobs[server.copies.pop(name)[0]]
        return "success"

    def list_blobs(self, prefix, delimiter):
        entries = {}
        for name, data in sorted(self.server.blobs.copy().items()):
            first, slash, _ = name.removeprefix(prefix).partition("/")
            if name.startswith(prefix) and slash and delimiter:
                entries[first] = f"<BlobPrefix><Name>{escape(prefix + first)}/</Name></BlobPrefix>"
            elif name.startswith(prefix):
                tag = self.etag(name).strip('"')  # Azure quotes it only in headers.
                about = f"<Etag>{tag}</Etag><Content-Length>{len(data)}</Content-Length>"
                about = f"<Properties>{about}<BlobType>BlockBlob</BlobType></Properties>"
                entries[name] = f"<Blob><Name>{escape(name)}</Name>{about}</Blob>"
        blobs = f"<Blobs>{''.join(entries.values())}</Blobs><NextMarker/>"
        body = f'<EnumerationResults ContainerName="box">{blobs}</EnumerationResults>'
        self.reply(200, body.encode(), {"Content-Type": "application/xml"})
