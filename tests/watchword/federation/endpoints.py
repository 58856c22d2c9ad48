"""Bundle endpoints for tests: their certificates, and the server and client of the SPIFFE project's Go library."""

import fcntl
import hashlib
import json
import os
import subprocess
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key

from identity.authority import generate_key
from identity.bundle_text import to_key_set, to_pem
from identity.spiffe import SpiffeID
from tests.federated import PARTNER
from tests.lab.federation.go import _BUILD, _compiler

SERVER = f"spiffe://{PARTNER}/bundle-server"

_SOURCE = Path(__file__).with_name("spiffe_peer")


def key_pem(key):
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def svid(authority, identity=SERVER, **options):
    """A chain and its key, as PEM."""
    key = generate_key()
    leaf = authority.issue(SpiffeID.parse(identity), key.public_key(), **options)
    return to_pem([leaf, *authority.intermediates]).encode(), key_pem(key)


def web_certificate(authority, address="127.0.0.1"):
    key, now = generate_key(), datetime.now(UTC)
    leaf = (
        x509.CertificateBuilder(authority.root.subject, x509.Name([]), key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(hours=1))
        .not_valid_after(now + timedelta(hours=1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(address))]), critical=True)
        .sign(load_pem_private_key(authority.to_parts()[1], None), hashes.SHA256())
    )
    return to_pem([leaf]).encode(), key_pem(key)


def key_set(*authorities, sequence=1, hint=1):
    return json.dumps(to_key_set([each.root for each in authorities], sequence) | {"spiffe_refresh_hint": hint})


def put(folder, certificate=None, bundle=None):
    files = dict(zip(("tls.crt", "tls.key"), certificate, strict=True)) if certificate else {}
    for name, content in (files | ({"bundle.json": bundle.encode()} if bundle else {})).items():
        (folder / "new").write_bytes(content)
        (folder / "new").rename(folder / name)


def go_program():
    """Its modules are downloaded once, and checked against go.sum."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "watchword", "go")
    home.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256(b"".join(each.read_bytes() for each in sorted(_SOURCE.iterdir()))).hexdigest()
    program = home / f"spiffe-peer-{digest[:16]}"
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            environment = os.environ | {"CGO_ENABLED": "0", "GOTOOLCHAIN": "local"}
            subprocess.run([_compiler(home), *_BUILD, "-o", program], cwd=_SOURCE, env=environment, check=True)
    return program


@contextmanager
def go_server(profile, folder, prefix=()):
    """Yields its URL."""
    with subprocess.Popen([*prefix, go_program(), "serve", profile, PARTNER, folder], stdout=subprocess.PIPE) as server:
        try:
            yield f"https://127.0.0.1:{int(server.stdout.readline())}/"
        finally:
            server.kill()


def go_fetch(domain, url, roots, *identity, prefix=()):
    """`roots` is a file of PEM."""
    command = [*prefix, go_program(), "fetch", domain, url, roots, *identity]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)
