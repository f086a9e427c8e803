"""The real llama.cpp, which `launch/test.sh` installs where it finds micromamba."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import free_port

FOLDERS = [Path(sys.prefix, "llama.cpp", place) for place in ("bin", "Library/bin")]
SECONDS_TO_START = 120


def program(name):
    found = shutil.which(name, path=os.pathsep.join([*map(str, FOLDERS), os.environ["PATH"]]))
    if not found:
        pytest.skip(f"{name} is not installed")
    return Path(found)


def ask(url, **request):
    """The server's JSON answer. With arguments, it is a POST."""
    body = json.dumps(request).encode() if request else None
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(
        urllib.request.Request(url, body, {"Content-Type": "application/json"}), timeout=120
    ) as got:
        return json.load(got)


def _is_healthy(url):
    try:
        return ask(f"{url}/health")["status"] == "ok"
    except OSError:
        return False


@contextmanager
def serving(gguf_path, *more_arguments):
    """Yields the address of a llama-server that has loaded the file."""
    port = free_port()
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + SECONDS_TO_START
    command = [program("llama-server"), "--model", gguf_path, "--host", "127.0.0.1", "--port", port, *more_arguments]
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            while not _is_healthy(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    pytest.fail(f"llama-server did not start:\n{log.read().decode(errors='replace')[-3000:]}")
                time.sleep(0.05)
            yield url
        finally:
            server.kill()
            server.wait()
