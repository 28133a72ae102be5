"""The two ends of one TLS connection, on a pair of sockets."""

import errno
import hashlib
import os
import select
import shutil
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, suppress
from typing import NamedTuple

import pytest

from plait import _native
from plait.bootstrap import tls
from tests.support import job

KEY = b"a key"


class End(NamedTuple):
    session: _native.Tls
    connection: socket.socket

    def send(self, data):
        return self.session.send(self.connection.fileno(), data)

    def recv(self, most=1 << 20):
        return self.session.recv(self.connection.fileno(), most)


@pytest.fixture
def stack():
    with ExitStack() as made:
        yield made


def connect(stack, servers_key=KEY):
    ours, theirs = map(stack.enter_context, socket.socketpair())
    ends = (
        End(tls.begin(KEY, is_server=False), ours),
        End(tls.begin(servers_key, is_server=True), theirs),
    )
    for _ in range(3):
        over = [tls.advance(*end) for end in ends]
    assert all(over)
    return ends


def assert_garbled(action):
    with pytest.raises(OSError) as caught:
        action()
    assert caught.value.errno == errno.EBADMSG


def test_another_key_fails_and_leaves_no_error_for_python(stack):
    assert_garbled(lambda: connect(stack, b"another"))
    # Python reads the thread's queue of OpenSSL's errors to tell why a call has ended.
    client = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), False, "x")
    with pytest.raises(ssl.SSLWantReadError):
        client.do_handshake()


def test_nothing_is_sent_before_the_handshake(stack):
    ours, theirs = map(stack.enter_context, socket.socketpair())
    with pytest.raises(OSError, match="not connected"):
        End(tls.begin(KEY, is_server=False), ours).send(b"early")
    with pytest.raises(BlockingIOError):
        theirs.recv(1, socket.MSG_DONTWAIT)


@pytest.mark.skipif(not shutil.which("openssl"), reason="this needs the program openssl")
def test_a_certificate_cannot_stand_in_for_the_key(stack, tmp_path):
    file = tmp_path / "server.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=plait -keyout /dev/stdout"
    file.write_bytes(subprocess.run(command.split(), capture_output=True, check=True).stdout)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(file)
    ours, theirs = map(stack.enter_context, socket.socketpair())
    theirs.setblocking(False)
    server = stack.enter_context(context.wrap_socket(theirs, True, False))
    client = tls.begin(KEY, is_server=False)
    assert not tls.advance(client, ours)
    with pytest.raises(ssl.SSLWantReadError):
        server.do_handshake()
    assert_garbled(lambda: tls.advance(client, ours))


def test_taken_bytes_arrive_whatever_becomes_of_their_memory(stack):
    client, server = connect(stack)
    sent, received, was_full = hashlib.sha256(), hashlib.sha256(), False
    for turn in range(40):
        data = bytearray(os.urandom(1000) * 700)
        with suppress(BlockingIOError):
            sent.update(data[: client.send(data)])
        data[:] = bytes(len(data))
        was_full |= client.session.has_unsent()
        with suppress(BlockingIOError):
            received.update(server.recv(1 + 7919 * turn))
    with suppress(BlockingIOError):
        while True:
            with suppress(BlockingIOError):
                client.session.flush(client.connection.fileno())
            received.update(server.recv())
    assert was_full and not client.session.has_unsent() and not server.session.has_buffered()
    assert received.digest() == sent.digest()


def test_it_tells_of_bytes_that_a_poll_cannot_show(stack):
    client, server = connect(stack)
    client.send(b"ab"), client.send(b"c")
    for letter in b"a", b"b":
        assert server.recv(1) == letter and server.session.has_buffered()
    assert server.recv(1) == b"c" and not server.session.has_buffered()


def test_half_a_record_is_nothing_yet_and_an_altered_one_is_an_error(stack):
    client, server = connect(stack)
    client.send(b"first"), client.send(b"second")
    wire = bytearray(server.connection.recv(1000))
    wire[-1] ^= 1
    client.connection.send(wire[:10])
    with pytest.raises(BlockingIOError):
        server.recv()
    assert not server.session.has_buffered()
    client.connection.send(wire[10:])
    assert server.recv() == b"first" and select.select([server.connection], [], [], 0)[0]
    assert_garbled(server.recv)
    assert_garbled(lambda: server.send(b"more"))


def test_the_key_changes_long_before_it_is_worn_out(stack):
    client, server = connect(stack)
    lengths = set()
    for _ in range(70_000):
        client.send(b"x")
        lengths.add(len(server.connection.recv(1000, socket.MSG_PEEK)))
        assert server.recv() == b"x"
    record = 5 + 1 + 16  # A header, the inner type, and a tag. A KeyUpdate has 5 bytes more.
    assert lengths == {record + 1, record + 5 + record + 1}


def writing_to_nobody(rank):
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    with ExitStack() as stack:
        client, server = connect(stack)
        server.send(b"last words")
        server.connection.close()
        with pytest.raises(BrokenPipeError):
            client.send(b"x")
        assert (client.recv(), client.recv()) == (b"last words", b"")


def test_a_closed_peer_raises_no_signal():
    job.run(1, writing_to_nobody, init=False)


_EXITING = """
import ctypes, threading
libc = ctypes.CDLL(None)
# Handlers run in reverse order, so this one keeps the process alive after OpenSSL's has run.
libc.__cxa_atexit(libc.usleep, ctypes.c_void_p(300_000), None)
import socket
from plait import _native

def shake_hands():
    while True:
        sessions = [_native.Tls(bytes(32), is_server) for is_server in (False, True)]
        for end, session in list(zip(socket.socketpair(), sessions)) * 3:
            try:
                session.handshake(end.fileno())
            except BlockingIOError:
                pass
        busy.set()

busy = threading.Event()
threading.Thread(target=shake_hands).start()
busy.wait()
libc.exit(0)
"""


def test_no_thread_uses_openssl_once_exit_has_freed_it(shell):
    done = shell.run("-c", _EXITING, program=[sys.executable])
    assert (done.returncode, done.stderr) == (0, b"")
