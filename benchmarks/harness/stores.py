"""Stores for sites to meet in: a real S3 server, and a delay in front of any store."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lowrank_tools.training.launch import free_port

BUCKET, ACCESS_KEY, SECRET_KEY = "lowrank", "a-test-key", "not-a-real-credential"
NO_SERVER = "needs SeaweedFS: micromamba install -c conda-forge seaweedfs"
SECONDS_TO_START = 90
_FIRST_WRITE = f"""
from obstore.store import from_url
options = {{"client_options": {{"allow_http": True}}, "retry_config": {{"max_retries": 100}}}}
from_url("s3://{BUCKET}", **options).put("ready", b"yes")
"""
"""It makes the bucket, and returns once the server has room for objects, which takes 15 seconds."""


def has_server() -> bool:
    return shutil.which("weed") is not None


class S3Server(ExitStack):
    """SeaweedFS, with an empty bucket. It speaks plain HTTP, so that what crosses the wire can be looked at."""

    def __init__(self, host: str = "127.0.0.1", inside: Sequence[str] = ()) -> None:
        """`inside` goes before the commands, to run them on another node."""
        super().__init__()
        folder, ports = Path(self.enter_context(tempfile.TemporaryDirectory())), set[int]()
        while len(ports) < 8:
            ports.add(free_port())
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "sites", "credentials": credentials, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [f"{service}.port{kind}" for service in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        flags: dict[str, Any] = dict(zip(names, ports)) | {"s3.port.iceberg": 0, "s3.config": folder / "s3.json"}
        flags |= {"dir": folder, "ip": host, "ip.bind": host, "master.telemetry": "false", "volume.max": 20}
        flags |= {"master.volumeSizeLimitMB": 256, "master.raftHashicorp": "true", "master.electionTimeout": "1s"}
        flags |= {"filer.localSocket": folder / "filer", "s3.localSocket": folder / "s3"}
        command = [*inside, "weed", "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
        log = self.enter_context((folder / "log").open("wb"))
        self._process = self.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log))
        self.callback(self._process.kill)
        endpoint = f"http://{host}:{flags['s3.port']}"
        self.environment = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
        self.environment |= {"AWS_ENDPOINT_URL": endpoint, "AWS_REGION": "us-east-1", "NO_PROXY": host}
        try:
            first_write = [*inside, sys.executable, "-c", _FIRST_WRITE]
            subprocess.run(first_write, env=os.environ | self.environment, check=True, timeout=SECONDS_TO_START)
        except subprocess.SubprocessError:
            said = (folder / "log").read_text()[-2000:]
            self.close()
            raise RuntimeError(f"SeaweedFS did not start: {said}") from None

    def freeze(self, frozen: bool = True) -> None:
        self._process.send_signal(signal.SIGSTOP if frozen else signal.SIGCONT)


class Delayed:
    """One of obstore's clients, whose requests each take longer. It counts them."""

    def __init__(self, client: Any, seconds: float) -> None:
        self._client, self._seconds = client, seconds
        self.list = client.list
        self.reads = self.writes = self.offered_bytes = 0

    def __getattr__(self, name: str) -> Callable[..., Any]:
        async def request(*args: Any, **kwargs: Any) -> Any:
            self.reads += name in ("get_async", "head_async")
            self.writes += name == "put_async"
            if name == "put_async" and "/offers/" in args[0] and not args[0].endswith("manifest"):
                self.offered_bytes += len(args[1])
            await asyncio.sleep(self._seconds / 2)
            try:
                return await getattr(self._client, name)(*args, **kwargs)
            finally:
                await asyncio.sleep(self._seconds / 2)

        return request
