"""`vllm serve` in processes of its own, on a free loopback port."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.request import ProxyHandler, Request, build_opener

import psutil
from prometheus_client.parser import text_string_to_metric_families

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_SECONDS = 600


class Server(NamedTuple):
    url: str
    process: psutil.Process
    log: Path

    def open(self, path, **body):
        data = json.dumps(body).encode() if body else None
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        return build_opener(ProxyHandler({})).open(request, timeout=3000)

    def post(self, path, **body):
        with self.open(path, **body) as response:
            return json.load(response)

    def series(self, name, *labels):
        """From `/metrics`, each sample's value by its value of the one label, or by a tuple of several."""
        with self.open("/metrics") as response:
            families = list(text_string_to_metric_families(response.read().decode()))
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        found = {itemgetter(*labels)(sample.labels): sample.value for sample in samples}
        assert len(found) == len(samples), samples
        return found

    def resident_mib(self):
        return sum(each.memory_info().rss for each in (self.process, *self.process.children(True))) // 2**20


@contextmanager
def serve(model, *flags, python=sys.executable, path=()):
    """`path` lists more folders to import from."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_LOGGING_LEVEL": "INFO",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    }
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *map(str, path)]))
    command = [python, "-m", "vllm.entrypoints.cli.main", "serve", model]
    command += ["--host=127.0.0.1", f"--port={port}"]
    command += ["--dtype=float32", "--max-model-len=256", f"--kv-cache-memory-bytes={2**28}", *flags]
    with TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        process = psutil.Popen(command, cwd=folder, env=environment, stdout=output, stderr=subprocess.STDOUT)
        try:
            yield _ready(Server(f"http://127.0.0.1:{port}", process, log))
        finally:
            for each in (*process.children(True), process) if process.poll() is None else ():
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()


def _ready(server):
    deadline = time.monotonic() + START_SECONDS
    while server.process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), server.open("/health"):
            return server
        time.sleep(0.5)
    raise AssertionError(f"The server did not start:\n{server.log.read_text()[-6000:]}")
