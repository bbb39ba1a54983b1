"""Real servers on loopback, and a proxy that slows one down or puts TLS in front of it."""

import contextlib
import os
import re
import select
import shutil
import signal
import socket
import ssl
import subprocess
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STORES_BIN = Path(os.environ.get("TEST_STORES_BIN", ROOT / "build/stores/bin"))


def program(name):
    found = shutil.which(name, path=f"{STORES_BIN}:{os.environ['PATH']}")
    assert found, f"{name} is missing; ./dev test remote installs it"
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def make_certificate(directory, name):
    """Self-signed, for 127.0.0.1. Returns the paths of the certificate and its key."""
    certificate, key = directory / f"{name}.crt", directory / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    command += f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True
    )
    return certificate, key


class Server:
    """A subclass gives `command`, `answers`, `address`, `environment` and the objects."""

    def __init__(self, directory):
        self.directory = directory
        directory.mkdir()
        self.port = free_port()
        self._process = None

    def start(self):
        with (self.directory / "log").open("ab") as log:
            self._process = subprocess.Popen(
                self.command, cwd=self.directory, stdout=log, stderr=log
            )
        eventually(lambda: self._process.poll() is not None or self.answers())
        assert self._process.poll() is None, (self.directory / "log").read_text()

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)


class Valkey(Server):
    """Valkey, or Debian's Redis. It saves nothing, so a restart empties it."""

    def __init__(self, directory, *options, redis=False, password=None):
        super().__init__(directory)
        self._password = password
        if redis:
            # It is also the server under that name, and its package starts no service.
            (directory / "redis-server").symlink_to(program("redis-check-rdb"))
        self.command = [directory / "redis-server" if redis else program("valkey-server")]
        self.command += ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *options]
        self.command += ["--requirepass", password] if password else []
        self.env = {"VALKEYCLI_AUTH": password} if password else {}
        self.start()

    def address(self, port=None):
        return f"valkey://127.0.0.1:{port or self.port}"

    def environment(self, port=None):
        return self.env

    def ask(self, *words):
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            stream = connection.makefile("rwb")
            for command in [("AUTH", self._password)] * bool(self._password) + [words]:
                encoded = [w if isinstance(w, bytes) else str(w).encode() for w in command]
                stream.write(b"*%d\r\n" % len(encoded))
                stream.writelines(b"$%d\r\n%s\r\n" % (len(word), word) for word in encoded)
                stream.flush()
                reply = self._reply(stream)
            return reply

    def _reply(self, stream):
        line = stream.readline()
        kind, rest = line[:1], line[1:-2]
        assert kind != b"-", rest
        if kind == b"*":
            return [self._reply(stream) for _ in range(int(rest))]
        if kind == b"$":
            return stream.read(int(rest) + 2)[:-2] if int(rest) >= 0 else None
        return int(rest) if kind == b":" else rest

    def answers(self):
        with contextlib.suppress(OSError, AssertionError):  # It refuses while it loads its data.
            return self.ask("PING") == b"PONG"
        return False

    def objects(self):
        return sorted(key.decode() for key in self.ask("KEYS", "kvtier/v1/segments/*"))

    def read(self, name):
        return self.ask("GET", name)

    def write(self, name, content):
        self.ask("SET", name, content)

    def record_count(self):
        return self.ask("HLEN", "kvtier/v1/generations")

    def lose_records(self):
        self.ask("DEL", "kvtier/v1/generations")


class Garage(Server):
    KEY_ID = "GK" + "0123456789ab" * 2
    SECRET = "5ec2e7" * 10 + "abcd"

    def __init__(self, directory):
        super().__init__(directory)
        rpc = f"127.0.0.1:{free_port()}"
        (directory / "garage.toml").write_text(
            f"""
            metadata_dir = "{directory}/meta"
            data_dir = "{directory}/data"
            db_engine = "sqlite"
            replication_factor = 1
            compression_level = "none"
            rpc_bind_addr = "{rpc}"
            rpc_public_addr = "{rpc}"
            rpc_secret = "{"1" * 64}"
            [s3_api]
            s3_region = "garage"
            api_bind_addr = "127.0.0.1:{self.port}"
            """
        )
        self._garage = [program("garage"), "-c", directory / "garage.toml"]
        self.command = ["env", "RUST_LOG=warn", *self._garage, "server"]
        self.start()
        node = self._manage("node id -q").split("@")[0]
        self._manage(f"layout assign -z here -c 10G {node}")
        self._manage("layout apply --version 1")
        self._manage(f"key import --yes {self.KEY_ID} {self.SECRET}")
        self._manage("bucket create cache")
        self._manage(f"bucket allow --read --write --owner cache --key {self.KEY_ID}")

    def _manage(self, words):
        command = [*self._garage, *words.split()]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def address(self, port=None):
        return "s3://cache/fleet/a"

    def environment(self, port=None):
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port or self.port}",
            "AWS_REGION": "garage",
            "AWS_ACCESS_KEY_ID": self.KEY_ID,
            "AWS_SECRET_ACCESS_KEY": self.SECRET,
        }

    def url(self, target):
        return f"http://127.0.0.1:{self.port}/cache{target}"

    def curl(self, *arguments, content=None):
        command = ["curl", "-sS", "--fail-with-body", "--noproxy", "*"]
        command += ["--aws-sigv4", "aws:amz:garage:s3", "--user", f"{self.KEY_ID}:{self.SECRET}"]
        command += ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", *arguments]
        ran = subprocess.run(command, input=content, capture_output=True)
        assert ran.returncode == 0, ran
        return ran.stdout

    def answers(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False

    def _list(self, folder):
        names = []
        while True:
            query = f"?list-type=2&prefix=fleet/a/v1/{folder}/"
            query += f"&start-after={names[-1]}" if names else ""
            page = self.curl(self.url(query.replace("/", "%2F"))).decode()
            names += re.findall("<Key>(.*?)</Key>", page)
            if "<IsTruncated>true" not in page:
                return names

    def objects(self):
        return self._list("segments")

    def read(self, name):
        return self.curl(self.url(f"/{name}"))

    def write(self, name, content):
        self.curl("-X", "PUT", "--data-binary", "@-", self.url(f"/{name}"), content=content)

    def record_count(self):
        return len(self._list("generations"))

    def lose_records(self):
        for name in self._list("generations"):
            self.curl("-X", "DELETE", self.url(f"/{name}"))


class Proxy:
    """Forwards to a port of loopback. Each piece of an answer is held back for `delay` seconds."""

    def __init__(self, port, certificate=None):
        self.delay = 0
        self.sent = bytearray()  # By the clients.
        self._target = port
        self._tls = None
        if certificate:
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._tls.load_cert_chain(*certificate)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.enter_context(client)
            if self._tls:
                client = stack.enter_context(self._tls.wrap_socket(client, server_side=True))
            server = stack.enter_context(socket.create_connection(("127.0.0.1", self._target)))
            for end in client, server:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for source in select.select([client, server], [], [])[0]:
                    if not (piece := source.recv(1 << 16)):
                        return
                    if source is client:
                        self.sent += piece
                    else:
                        time.sleep(self.delay)
                    (server if source is client else client).sendall(piece)
