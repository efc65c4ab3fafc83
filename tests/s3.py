"""rclone's S3 server on loopback, and a relay in front of it."""

import os
import shutil
import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress
from unittest import mock

from tests.cluster import wait_until
from tests.support import need

KEY, SECRET = "tester", "s3cr3t-of-the-tests"


class Relay(socketserver.ThreadingTCPServer):
    """Of every `fault_every` large answers, one is cut off or has a bit flipped."""

    daemon_threads = True
    fault_every = faults = sent = answers = 0

    def finish_request(self, client, _):
        with socket.create_connection(self.target) as server, suppress(OSError):
            threading.Thread(target=self._forward, args=(client, server), daemon=True).start()
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            fresh = False
            while data := bytearray(server.recv(2**20)):
                fresh |= data.startswith(b"HTTP/")
                self.sent += len(data)
                if self.fault_every and fresh and len(data) > 2000 and b'"kind"' not in data:
                    fresh, self.answers = False, self.answers + 1
                    if self.answers % self.fault_every == 0:
                        self.faults += 1
                        if self.faults % 2:
                            client.sendall(data[:1000])
                            return
                        data[1500] ^= 1
                client.sendall(data)

    @staticmethod
    def _forward(client, server):
        with suppress(OSError):
            while data := client.recv(2**20):
                server.sendall(data)
            server.shutdown(socket.SHUT_WR)


@contextmanager
def s3_server(folder, relayed=True):
    """Yields the relay, whose `bucket` is the folder of s3://shop.

    The environment leads there and nowhere else.
    """
    need(shutil.which("rclone"), "needs rclone 1.65 or later, as an S3 server")
    relay = Relay(("127.0.0.1", 0), None)
    relay.bucket = folder / "shop"
    relay.bucket.mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        relay.target = free.getsockname()
    command = [
        "rclone",
        "serve",
        "s3",
        folder,
        f"--addr=127.0.0.1:{relay.target[1]}",
        f"--auth-key={KEY},{SECRET}",
    ]
    server = subprocess.Popen([*command, "--dir-cache-time=0s", "--etag-hash=", "--config=", "--quiet"])
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{(relay.server_address if relayed else relay.target)[1]}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "*",
    }

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(relay.target) == 0

    threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
    try:
        wait_until(is_listening, seconds=20)
        with mock.patch.dict(os.environ, environment):
            yield relay
    finally:
        relay.shutdown()
        relay.server_close()
        server.kill()
        server.wait()
