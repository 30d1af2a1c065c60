"""A Ray instance of the test's own, which listens on loopback and contacts nothing else.

Run as a program, this is its head node: it prints its address, and ends with its standard input.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class LocalRay:
    url: str
    address: str
    environment: dict[str, str]
    head: psutil.Process

    def serve_run(self, *arguments, **variables):
        """What `serve run` prints, since it exits with 0 even when the deployment fails."""
        hook = json.dumps({"worker_process_setup_hook": "support.local_ray.keep_replica_on_loopback"})
        command = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()", "run", "--non-blocking"]
        command += ["--address", self.address, "--runtime-env-json", hook, *arguments]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(command, env=self.environment | variables, text=True, timeout=300, **streams).stdout

    def processes(self):
        return [self.head, *self.head.children(recursive=True)]


@contextlib.contextmanager
def local_ray(cpus):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # Not pytest's folder, whose path is too long for Ray's Unix sockets.
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        # Without this file Ray asks the clouds' metadata addresses where it is, even with usage statistics off.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "PYTHONPATH": str(Path(__file__).parents[1]),
            "RAY_DEDUP_LOGS": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            # On Linux too, this puts the node on loopback. Otherwise Ray finds its address by way of 8.8.8.8.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        command = [sys.executable, "-m", "support.local_ray", str(cpus), str(port)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with psutil.Popen(command, env=environment, text=True, **pipes) as head:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:"), address
            ray = LocalRay(f"http://127.0.0.1:{port}", address, environment, head)
            try:
                yield ray
            finally:
                processes = ray.processes()
                head.stdin.close()
                for survivor in psutil.wait_procs(processes, timeout=10)[1]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        survivor.kill()


def keep_replica_on_loopback():
    """Ray gives every replica a gRPC port on all interfaces, and has no setting for it."""
    from ray._common import tls_utils

    add_port = tls_utils.add_port_to_grpc_server
    tls_utils.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))
    assert "ray.serve._private.replica" not in sys.modules, "it has already imported the original"


def run_head(cpus, port):
    import ray
    from ray import serve

    # "local" joins no other instance. Given counts stop the search for accelerators, which for TPUs asks a cloud.
    context = ray.init(
        address="local",
        include_dashboard=False,
        num_cpus=cpus,
        num_gpus=0,
        resources={"TPU": 0},
        object_store_memory=100 << 20,
        log_to_driver=False,
    )
    serve.start(http_options={"port": port})
    print(context.address_info["gcs_address"], flush=True)
    sys.stdin.read()
    ray.shutdown()


if __name__ == "__main__":
    run_head(*map(int, sys.argv[1:]))
