"""A destination of each kind, seen through stock clients and never through hfx."""

import os
import shutil
import uuid
from pathlib import Path

from datasets import load_dataset
from huggingface_hub import CommitOperationAdd, HfApi

from tests.support.checks import contents


class Place:
    def upload(self, folder):
        self.write(contents(folder))

    def rows(self, *config, **arguments):
        """Each split's `id` column, as stock `load_dataset` gives it."""
        loaded = self.load(*config, **arguments)
        return {name: [row["id"] for row in split] for name, split in loaded.items()}

    def shards(self):
        return sorted(name for name in self.names() if name.endswith(".parquet"))

    def contents(self):
        return {name: self.read(name) for name in self.names()}

    def load(self, *config, **arguments):
        """Stock cannot take most remote folders, so it gets a downloaded copy."""
        return load_dataset(str(self.download(self.scratch / "copy")), *config, **arguments)

    def download(self, folder):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        Local(folder).write(self.contents())
        return folder


class Local(Place):
    def __init__(self, root):
        self.root, self.url = Path(root), str(root)

    def fresh(self):
        return Local(self.root.with_name(uuid.uuid4().hex))

    def names(self):
        files = (path for path in self.root.rglob("*") if path.is_file())
        return {path.relative_to(self.root).as_posix() for path in files}

    def read(self, name):
        return (self.root / name).read_bytes()

    def write(self, files):
        for name, data in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(data)

    def delete(self, name):
        (self.root / name).unlink()

    def load(self, *config, **arguments):
        return load_dataset(str(self.root), *config, **arguments)


class Sftp(Local):
    """A local folder, which hfx reaches through the server."""

    def __init__(self, server, root):
        super().__init__(root)
        self.server, self.url = server, f"sftp://me@127.0.0.1:{server.port}{root}"

    def fresh(self):
        return Sftp(self.server, super().fresh().root)


class Azure(Place):
    def __init__(self, server, scratch):
        self.server, self.scratch, self.prefix = server, scratch, f"{uuid.uuid4().hex[:12]}/"
        self.url = f"az://box/{self.prefix[:-1]}"

    def fresh(self):
        return Azure(self.server, self.scratch)

    def names(self):
        blobs = (name for name in list(self.server.blobs) if name.startswith(self.prefix))
        return {name.removeprefix(self.prefix) for name in blobs}

    def read(self, name):
        return self.server.blobs[self.prefix + name]

    def write(self, files):
        self.server.blobs |= {self.prefix + name: data for name, data in files.items()}

    def delete(self, name):
        del self.server.blobs[self.prefix + name]


class S3(Place):
    def __init__(self, client, scratch, bucket=None):
        self.client, self.scratch = client, scratch
        self.bucket = bucket or f"b{uuid.uuid4().hex}"
        self.prefix = f"some/{uuid.uuid4().hex[:6]}/"
        self.url = f"s3://{self.bucket}/{self.prefix[:-1]}"
        if not bucket:
            client.create_bucket(Bucket=self.bucket)

    def fresh(self):
        return S3(self.client, self.scratch, self.bucket)

    def names(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.bucket, Prefix=self.prefix
        )
        keys = (each["Key"] for page in pages for each in page.get("Contents", []))
        return {key.removeprefix(self.prefix) for key in keys}

    def read(self, name):
        return self.client.get_object(Bucket=self.bucket, Key=self.prefix + name)["Body"].read()

    def write(self, files):
        for name, data in files.items():
            self.client.put_object(Bucket=self.bucket, Key=self.prefix + name, Body=data)

    def delete(self, name):
        self.client.delete_object(Bucket=self.bucket, Key=self.prefix + name)


class Hub(Place):
    def __init__(self, server):
        self.server, self.api = server, HfApi(endpoint=os.environ["HF_ENDPOINT"])
        self.repo = f"user/r{uuid.uuid4().hex[:12]}"
        self.url = f"hf://datasets/{self.repo}"

    def fresh(self):
        return Hub(self.server)

    def names(self):
        if self.repo not in self.server.store.repos:
            return set()
        return set(self._head()["files"]) - {".gitattributes"}

    def read(self, name):
        return self.server.store.blob_path(self._head()["files"][name]["sha256"]).read_bytes()

    def write(self, files):
        self.api.create_repo(self.repo, repo_type="dataset", exist_ok=True)
        additions = [CommitOperationAdd(name, data) for name, data in files.items()]
        self.api.create_commit(self.repo, additions, repo_type="dataset", commit_message="Upload")

    def delete(self, name):
        self.api.delete_file(name, self.repo, repo_type="dataset")

    def load(self, *config, **arguments):
        return load_dataset(self.repo, *config, **arguments)

    def is_private(self):
        return self.api.dataset_info(self.repo).private

    def commits(self):
        return self.api.list_repo_commits(self.repo, repo_type="dataset")

    def _head(self):
        return self.server.store.read_commit(self.server.store.repos[self.repo], "main")


class Bucket(Place):
    def __init__(self, server):
        self.server, self.api = server, HfApi(endpoint=os.environ["HF_ENDPOINT"])
        self.bucket = f"user/b{uuid.uuid4().hex[:12]}"
        self.url = f"hf://buckets/{self.bucket}/some"

    def fresh(self):
        return Bucket(self.server)

    def names(self):
        paths = self.server.buckets.get(self.bucket, {}).get("files", {})
        return {path.removeprefix("some/") for path in paths if path.startswith("some/")}

    def read(self, name):
        blob = self.server.xet_files[self.server.buckets[self.bucket]["files"][f"some/{name}"]]
        return self.server.store.blob_path(blob["sha256"]).read_bytes()

    def write(self, files):
        self.api.create_bucket(self.bucket, exist_ok=True)
        added = [(data, f"some/{name}") for name, data in files.items()]
        self.api.batch_bucket_files(self.bucket, add=added)

    def load(self, *config, **arguments):
        return load_dataset(self.url, *config, **arguments)

    def is_private(self):
        return self.api.bucket_info(self.bucket).private
