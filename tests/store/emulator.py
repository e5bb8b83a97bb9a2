"""Run a module where ``gs://bucket`` is an emulator on loopback, and nothing else can be reached.

By default, Google's clients look for credentials at a cloud's metadata address. So the module gets
a process of its own, with a clean environment in which every setting is made before any client is
imported, and with no network but loopback where the system allows that.

    python -m tests.store.emulator pytest tests/store/in_bucket.py -s
"""

import fcntl
import json
import logging
import os
import runpy
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

REQUESTS = []  # the first line of each request that the emulator has answered


def settings(port):
    url = f"http://127.0.0.1:{port}"
    fsspec = json.dumps({"token": "anon", "endpoint_url": url, "project": "none"})
    return {
        "STORAGE_EMULATOR_HOST": url,
        "TENSORSTORE_GCS_HTTP_URL": url,
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy",
        "NO_GCE_CHECK": "true",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "DO_NOT_TRACK": "1",
        "FSSPEC_GS": fsspec,
        "FSSPEC_GCS": fsspec,
        "EPATH_USE_TF": "false",  # TensorFlow has a client of its own
        "EMULATOR_PORT": str(port),
    }


def python(code):
    """The command for a further process within the emulator's, which shares its bucket."""
    return [sys.executable, "-c", f"from tests.store.emulator import confine; confine()\n{code}"]


def run(*arguments, **options):
    """Run a module, given with its arguments, beside a new emulator."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    kept = {n: v for n, v in os.environ.items() if n.startswith(("JAX_", "XLA_", "PYTHON"))}
    isolation = [shutil.which("unshare"), "--map-root-user", "--net"]
    if not isolation[0] or subprocess.run([*isolation, "true"], capture_output=True).returncode:
        isolation = []
    code = f"from tests.store.emulator import serve; serve({bool(isolation)})"
    with tempfile.TemporaryDirectory() as home:
        return subprocess.run(
            [*isolation, *python(code), *arguments],
            env=kept | settings(port) | {"HOME": home, "TMPDIR": home, "JAX_PLATFORMS": "cpu"},
            cwd=Path(__file__).parents[2],
            **options,
        )


def confine():
    port = int(os.environ["EMULATOR_PORT"])
    assert settings(port).items() <= os.environ.items()
    assert not {"fsspec", "gcsfs", "google.auth", "orbax", "tensorstore"} & sys.modules.keys()
    sys.modules["google.cloud.storage_control_v2"] = None  # or Orbax makes a client of the real one
    # Each upload of gcsfs imports its gRPC extension, which needs that module, but never uses it.
    sys.modules["gcsfs.extended_gcsfs"] = mock.Mock(ExtendedGcsFileSystem=type("Unused", (), {}))

    def audit(event, details):
        address = {"socket.connect": details[1:2], "socket.getaddrinfo": [details[:2]]}.get(event)
        if address and address[0] != ("127.0.0.1", port):
            os.write(2, f"A client tried to reach {address[0]}.\n".encode())
            os._exit(70)  # it would catch an exception, and try elsewhere

    sys.addaudithook(lambda event, details: event.startswith("socket.") and audit(event, details))


def require_confined():
    if sys.modules.get("google.cloud.storage_control_v2", "absent") is not None:
        raise RuntimeError("Run this through tests.store.emulator, which keeps it off the network.")


def serve(is_isolated):
    from gcp_storage_emulator import server
    from gcp_storage_emulator.handlers import objects

    def download(request, response, storage, download=objects.download):
        """The real service sends this header, and TensorStore needs it to update a file."""
        download(request, response, storage)
        if response.status < 300:
            found = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
            response["x-goog-generation"] = found["generation"]

    objects.download = download

    if is_isolated:  # a new network's loopback is down
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, UP
    logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)  # it reports every 404
    server.RequestHandler.log_request = lambda handler, *_: REQUESTS.append(handler.requestline)
    server.server.HTTPServer.request_queue_size = 128  # or a burst of requests waits for a second
    server.server.HTTPServer.handle_error = lambda *_: None  # gcsfs cancels some of its requests
    port = int(os.environ["EMULATOR_PORT"])
    with server.create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket"):
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:]).returncode)
