import json
import os
import random
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import botocore.session
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from trainprint.store.store import Store

KEYS = {"AWS_ACCESS_KEY_ID": "TESTACCESSKEY", "AWS_SECRET_ACCESS_KEY": "test-secret-key"}
TOOLS = Path(__file__).parents[2] / ".tools/seaweedfs/bin"
PORT_FLAGS = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def free_ports(count):
    """Below the range that the kernel hands out, so that no other test's connection takes one meanwhile."""
    ports = []
    with ExitStack() as held:
        for port in random.SystemRandom().sample(range(12000, 30000), 200):
            try:
                held.enter_context(socket.socket()).bind(("127.0.0.1", port))
            except OSError:
                continue
            ports.append(port)
    return ports[:count]


def isolate_aws(patch):
    """No file or variable of the developer's applies, and a metadata look-up could only reach loopback."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            patch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        patch.setenv(name, os.devnull)
    patch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"http://127.0.0.1:{free_ports(1)[0]}")
    for name, value in KEYS.items():
        patch.setenv(name, value)


@pytest.fixture
def aws_keys(monkeypatch):
    isolate_aws(monkeypatch)
    return KEYS


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The address of a SeaweedFS that has a bucket named `bucket`."""
    weed = shutil.which("weed") or shutil.which("weed", path=TOOLS)
    if weed is None:
        give_up = pytest.fail if os.environ.get("TRAINPRINT_TEST_EVERYTHING") == "1" else pytest.skip
        give_up("needs SeaweedFS: micromamba create -y -p .tools/seaweedfs -c conda-forge seaweedfs")
    folder = tmp_path_factory.mktemp("weed")
    command, ports = weed_command(weed, folder, "127.0.0.1")
    address = f"127.0.0.1:{ports['-s3.port']}"
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env={"HOME": str(folder)})
    try:
        with pytest.MonkeyPatch.context() as patch:
            isolate_aws(patch)
            _create_bucket(address, server, folder / "log")
        yield address
    finally:
        server.kill()
        server.wait()
        remove_sockets(ports)


def weed_command(weed, folder, ip):
    """Return the command that starts SeaweedFS, and its ports by their flags."""
    keys = {"accessKey": KEYS["AWS_ACCESS_KEY_ID"], "secretKey": KEYS["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = dict(zip(PORT_FLAGS, free_ports(len(PORT_FLAGS)), strict=True))
    command = [
        *(weed, "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json", "-master.telemetry=false"),
        *(f"-ip={ip}", f"-ip.bind={ip}", f"-s3.ip.bind={ip}", "-s3.port.iceberg=0"),
        *("-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=1MiB"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"{flag}={port}" for flag, port in ports.items()),
    ]
    return command, ports


def remove_sockets(ports):
    for port in ports.values():
        for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
            leftover.unlink()


def _create_bucket(address, server, log):
    config = Config(retries={"total_max_attempts": 1}, request_checksum_calculation="when_required")
    client = botocore.session.get_session().create_client(
        "s3", "us-east-1", endpoint_url=f"http://{address}", config=config
    )
    deadline = time.monotonic() + 120
    while True:
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket="bucket")
            # A young server takes one write, and holds up the next for 20 s while it warms up.
            for key in ("started", "ready"):
                client.put_object(Bucket="bucket", Key=key, Body=bytes(5000))
            return
        except (BotoCoreError, ClientError):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.2)


@pytest.fixture
def s3_url(s3_server, aws_keys):
    return f"s3://bucket/{uuid.uuid4().hex}/store?endpoint_override={s3_server}&scheme=http&region=us-east-1"


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture(params=["folder", "s3"])
def any_store(request):
    return Store(request.getfixturevalue("s3_url")) if request.param == "s3" else request.getfixturevalue("store")
