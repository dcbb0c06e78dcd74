"""Buckets, and the upload half of Xet's storage, as more routes of the Hub's stand-in.

Xet follows its published protocol, for chunks that are not compressed. Buckets are inferred from
what the client sends and expects.
"""

import json
import struct
import time

from tests.support.hub_server import HubError, Reply, json_reply, route

BUCKET = r"/buckets/([^/]+/[^/]+)"
DATE = "2026-01-01T00:00:00.000Z"
RECORD = 48
HAS_VERIFICATION, HAS_SHA256 = 1 << 31, 1 << 30


def hash_text(raw):
    return "".join(f"{word:016x}" for word in struct.unpack("<4Q", raw))


@route("GET", r"/api/(?:datasets|buckets)/[^/]+/[^/]+/xet-write-token(?:/.*)?")
def xet_token(call):
    call.authenticate(required=True)
    expiry = int(time.time()) + 900
    headers = {"X-Xet-Cas-Url": call.hub.url, "X-Xet-Access-Token": "xet"}
    headers["X-Xet-Token-Expiration"] = str(expiry)
    return json_reply({"casUrl": call.hub.url, "accessToken": "xet", "exp": expiry}, 200, headers)


@route("POST", r"/v1/xorbs/default/(\w+)")
def upload_xorb(call, name):
    chunks = call.hub.xorbs[name] = []
    while (header := call.body.read(8))[:1] == b"\0":  # A footer may follow the chunks.
        if header[4]:
            raise HubError(400, "The stand-in takes no compressed chunks")
        chunks.append(call.body.read(int.from_bytes(header[1:4], "little")))
    return json_reply({"was_inserted": True})


@route("POST", r"(?:/v1)?/shards")
def upload_shard(call):
    """A shard of Xet says which chunks make up each file."""
    call.body.read(RECORD)
    while (header := call.body.read(RECORD))[:32] != b"\xff" * 32:
        name, flags, terms = struct.unpack("<32sII8x", header)
        content = b""
        for _ in range(terms):
            xorb, first, stop = struct.unpack("<32s8xII", call.body.read(RECORD))
            content += b"".join(call.hub.xorbs[hash_text(xorb)][first:stop])
        call.body.read(RECORD * (terms * bool(flags & HAS_VERIFICATION) + bool(flags & HAS_SHA256)))
        call.hub.xet_files[hash_text(name)] = call.hub.store.regular_blob(content)
    return json_reply({"result": 1})


@route("GET", r"/v1/chunks/.*")
@route("POST", r"/v[2-9]/.*|/v1/xorb[-/].*grant.*")
def not_known(call):
    raise HubError(404, "Not found")


def bucket_of(call, name, write=False):
    known, bucket = call.authenticate(required=write), call.hub.buckets.get(name)
    if bucket is None or (bucket["private"] and not known):
        raise HubError(404 if known else 401, "Bucket not found", "RepoNotFound")
    return bucket


def entry(call, path, xet_hash):
    size = call.hub.xet_files[xet_hash]["size"]
    return {"type": "file", "path": path, "size": size, "xetHash": xet_hash, "uploadedAt": DATE}


@route("POST", "/api" + BUCKET)
def create_bucket(call, name):
    call.authenticate(required=True)
    url = f"{call.hub.url}/buckets/{name}"
    if name in call.hub.buckets:
        raise HubError(409, "You already created this bucket", url=url)
    private = bool(call.json.get("private")) or call.json.get("visibility") == "private"
    call.hub.buckets[name] = {"private": private, "files": {}}
    return json_reply({"url": url})


@route("GET", "/api" + BUCKET)
def bucket_info(call, name):
    private = bucket_of(call, name)["private"]
    return json_reply(
        {"id": name, "private": private, "createdAt": DATE, "size": 0, "totalFiles": 0}
    )


@route("GET", "/api" + BUCKET + "/tree(?:/(.*))?")
def list_bucket(call, name, prefix):
    files = bucket_of(call, name)["files"]
    found = {path: entry(call, path, files[path]) for path in files if path.startswith(prefix)}
    if call.query.get("recursive", "true").lower() == "false":
        depth = prefix.rstrip("/").count("/") + 2 if prefix else 1
        for path in [path for path in found if path.count("/") >= depth]:
            del found[path]
            folder = "/".join(path.split("/")[:depth])
            found[folder] = {"type": "directory", "path": folder, "uploadedAt": DATE}
    return call.page([found[path] for path in sorted(found)])


@route("POST", "/api" + BUCKET + "/paths-info")
def bucket_paths(call, name):
    files = bucket_of(call, name)["files"]
    return json_reply([entry(call, p, files[p]) for p in call.json["paths"] if p in files])


@route("POST", "/api" + BUCKET + "/batch")
def change_bucket(call, name):
    files = bucket_of(call, name, write=True)["files"]
    for operation in map(json.loads, call.body):
        if operation["type"] == "deleteFile":
            files.pop(operation["path"], None)
        elif operation["xetHash"] in call.hub.xet_files:
            files[operation["path"]] = operation["xetHash"]
        else:
            raise HubError(400, "The content was not uploaded")
    return json_reply({"success": True, "failed": []})


@route("GET", BUCKET + "/resolve/(.+)")
def resolve_in_bucket(call, name, path):
    if (xet_hash := bucket_of(call, name)["files"].get(path)) is None:
        raise HubError(404, "Entry not found", "EntryNotFound")
    blob = call.hub.xet_files[xet_hash]
    headers = {"Location": call.signed_link(blob["sha256"]), "X-Linked-Size": str(blob["size"])}
    headers |= {"X-Xet-Hash": xet_hash, "X-Xet-Refresh-Route": f"{call.hub.url}/unused"}
    return Reply(302, headers={**headers, "X-Linked-Etag": f'"{xet_hash}"'})
