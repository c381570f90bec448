"""--rpc's addresses, and servers that misbehave. tests/real_loaders/test_llama_rpc.py has the real server."""

import socket
import struct
import threading
from contextlib import contextmanager, suppress

import pytest

from autosplit.common.errors import AutosplitError
from autosplit.common.units import GIB, MIB
from autosplit.hardware import find_machine, remote
from autosplit.hardware.rpc_addresses import parse_servers


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("192.168.1.20:50052", ["192.168.1.20:50052"]),
        (" a:1 , B.lan:2, ", ["a:1", "B.lan:2"]),
        ("a:1 b:2;c:3\r\n", ["a:1", "b:2", "c:3"]),
        ("'a:1'", ["a:1"]),
        ("a:1=4090,3060", ["a:1=4090,3060"]),
        ("a:1 = RTX 3090 x2, b:2=24GB,12GB,c:3", ["a:1=RTX 3090 x2", "b:2=24GB,12GB", "c:3"]),
        (["a:1,b:2=P40", r"c:3=C:\my files\box.json"], ["a:1", "b:2=P40", r"c:3=C:\my files\box.json"]),
        ("None", []),
        ([], []),
    ],
)
def test_addresses(given, expected):
    assert list(map(str, parse_servers(given))) == expected


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("box", "box:50052"),
        ("a:1,box", "box:50052"),
        ("box=3090", "box:50052"),
        ("50052", "not HOST:PORT"),
        ("", "not HOST:PORT"),
        ("-x:1", "not HOST:PORT"),
        ("a;rm:x", "not HOST:PORT|no port"),
        ("a\x1b[2J:1", r"'a\\x1b"),
        ("[::1]:50052", "only IPv4"),
        ("fe80:0:0:0:1:2:3:4", "only IPv4"),
        ("tcp://box:50052/", "Write box:50052"),
        ("box:0", "1 to 65535"),
        ("box:65536", "1 to 65535"),
        ("0.0.0.0:50052", "where a server listens"),
        ("192.168.1:50052", "four numbers"),
        ("192.168.1.010:50052", "four numbers"),
        ("box:1=", "no cards"),
        (["box:1", "BOX:1=3090"], "twice"),
    ],
)
def test_a_bad_address_gets_its_fix(given, words):
    with pytest.raises(AutosplitError, match=words):
        parse_servers(given)


def framed(body):
    return struct.pack("<Q", len(body)) + body


def replies(major=10, memory=((20 * GIB, 24 * GIB),)):
    sizes = (struct.pack("<QQ", *each) for each in memory)
    return [framed(each) for each in (bytes([major, 1, 2]) + bytes(25), struct.pack("<I", len(memory)), *sizes)]


@contextmanager
def server(answers):
    """It gives each client one answer for each request. At None it waits for the end of the test."""
    done = threading.Event()

    def serve(listener):
        with suppress(OSError):
            while True:
                with listener.accept()[0] as link:
                    for answer in answers:
                        if not link.recv(64) or (answer is None and done.wait()):
                            break
                        link.sendall(answer)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, args=[listener], daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        done.set()


def machine_with(*servers, platform="linux"):
    return remote.with_servers(find_machine("3090", platform), parse_servers(servers))


def test_a_server_is_asked():
    with server(replies(memory=[(20 * GIB, 24 * GIB), (5 * GIB, 8 * GIB)])) as address:
        machine = machine_with(address, platform="windows")
    _, first, second = machine.cards
    assert (first.free_bytes, second.total_bytes, second.server) == (20 * GIB, 8 * GIB, address)
    assert machine.default_overhead(second) < 512 * MIB  # neither its context nor this machine's Windows counts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("answers", "words"),
    [
        (replies(major=11), "speaks protocol 11.1.2"),
        ([b""], "an old build"),
        ([b"HTTP/1.1 400 Bad Request\r\n\x1b[2J"], "does not answer as"),
        (replies(memory=[]), "does not answer as"),
        (replies(memory=[(2**63, 2**63)]), "does not answer as"),
        (replies()[:2], "does not answer as"),
        ([None], "took too long"),
    ],
)
def test_a_server_that_cannot_be_used(answers, words, monkeypatch, cli):
    if answers == [None]:
        monkeypatch.setattr(remote, "SECONDS", 0.7)
    with server(answers) as address:
        result = cli("gpus", "--gpus", "3090", "--rpc", address)
    assert result.status == 2 and words in " ".join(result.err.split()) and f"{address}=" in result.err


def test_a_server_that_is_down():
    with socket.socket() as unused, pytest.raises(AutosplitError, match="is not running"):
        unused.bind(("127.0.0.1", 0))
        machine_with(f"127.0.0.1:{unused.getsockname()[1]}")


def test_one_server_under_two_names_is_not_counted_twice():
    with server(replies()) as address, pytest.raises(AutosplitError, match="the same RPC server"):
        machine_with(address, address.replace("127.0.0.1", "localhost"))
