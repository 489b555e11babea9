"""What a caller at the coordinator's port can send, and the code that leads to that port."""

import asyncio
import ipaddress
import socket
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_hetero.control import discovery, join_code, network, preauth
from lightning_hetero.control.join_code import JoinCode
from lightning_hetero.control.listener import PreauthListener
from lightning_hetero.control.preauth import Purpose

KEY = "the key"
NAMES = st.from_regex(r"[a-z][a-z0-9-]{0,20}(\.[a-z]{1,9}){0,3}", fullmatch=True)
CODES = st.builds(
    JoinCode,
    st.binary(min_size=16, max_size=16),
    st.integers(1, 65535),
    st.lists(NAMES | st.ip_addresses().map(str), max_size=6).map(tuple),
)


def damaged(data, place, noise):
    place %= len(data)
    return data[:place] + noise + data[place + len(noise) :]


@given(CODES)
def test_a_code_survives_a_change_of_case_and_line_breaks(code):
    text = code.encode()
    assert JoinCode.decode(f" {text[:20].upper()}\r\n{text[20:]}\n") == code


@given(CODES, st.integers(0), st.text(min_size=1, max_size=3), st.booleans())
def test_a_damaged_code_is_refused_or_is_the_same_code(code, place, noise, is_cut):
    text = code.encode()
    with suppress(ValueError):
        assert JoinCode.decode(text[: place % len(text)] if is_cut else damaged(text, place, noise)) == code


@given(st.binary(max_size=80))
def test_any_bytes_with_a_right_checksum_give_a_code_or_the_usual_error(data):
    text = join_code.base64.b32encode(data + join_code._checksum(data)).decode().rstrip("=")
    message = "incomplete or mistyped"
    try:
        hosts = JoinCode.decode(text).hosts
    except ValueError as error:
        message, hosts = str(error), ()
    assert "incomplete or mistyped" in message
    assert all(each.isascii() or ipaddress.ip_address(each) for each in hosts)


def send_to_port(*requests):
    """Send each request in two pieces to one real port, and return its answers and the admitted purposes."""
    admitted = []

    def admit(end, purpose, ticket):
        admitted.append(purpose)
        end.close()

    async def call(port, data):
        reader, writer = await asyncio.open_connection(network.LOOPBACK, port)
        answer = b""
        with suppress(OSError):
            for piece in (data[:5], data[5:]):
                writer.write(piece)
                await asyncio.sleep(0)
            writer.write_eof()
            answer = await reader.read()
        writer.close()
        return answer

    async def main():
        with network.listen(network.LOOPBACK) as listener:
            gate = asyncio.create_task(PreauthListener(KEY, admit, 5).serve(listener))
            answers = [await asyncio.wait_for(call(listener.getsockname()[1], each), 10) for each in requests]
            assert not gate.done()
            gate.cancel()
            await asyncio.gather(gate, return_exceptions=True)
        return answers

    return asyncio.run(main()), admitted


def test_a_request_is_admitted_once_and_the_answer_proves_the_key():
    request = preauth.request(name := preauth.signed_name(KEY, Purpose.AGENT))
    (first, repeated), admitted = send_to_port(request, request)
    assert admitted == [Purpose.AGENT]
    preauth.check_answer(KEY, name, first)
    with pytest.raises(ConnectionError):
        preauth.check_answer("another key", name, first)
    with pytest.raises(preauth.WrongSecret):
        preauth.check_answer(KEY, name, repeated)


@given(st.integers(0), st.binary(min_size=1, max_size=8), st.binary(max_size=200))
def test_a_damaged_request_and_garbage_are_not_admitted(place, noise, garbage):
    genuine = preauth.request(preauth.signed_name(KEY, Purpose.AGENT, "0" * preauth.TICKET_LENGTH))
    request = damaged(genuine, place, noise)
    answers, admitted = send_to_port(request, garbage, preauth.request(preauth.signed_name("a guess", Purpose.AGENT)))
    # The last two bytes are SOCKS5's port, which means nothing here.
    assert admitted == [Purpose.AGENT] * request.startswith(genuine[:-2])
    assert all(each in (b"", preauth.GREETING_REPLY, preauth.GREETING_REPLY + preauth.REFUSAL) for each in answers[1:])


@given(st.binary(max_size=14))
def test_no_answer_but_the_coordinators_is_accepted(answer):
    with pytest.raises((ConnectionError, preauth.WrongSecret)):
        preauth.check_answer(KEY, preauth.signed_name(KEY, Purpose.PROBE, "0" * preauth.TICKET_LENGTH), answer)


def test_another_protocol_is_refused_by_name(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(preauth, "PROTOCOL", 99)
        name = preauth.signed_name(KEY, Purpose.AGENT)
    (answer,), admitted = send_to_port(preauth.request(name))
    assert admitted == []
    with pytest.raises(preauth.ProtocolMismatch, match="Install the same release"):
        preauth.check_answer(KEY, name, answer)


def test_what_mdns_announces_names_neither_the_machine_nor_this_package():
    first, second = ("".join(discovery._names(key)) for key in (KEY, "another key"))
    assert first != second
    assert not any(word in first for word in (f"{socket.gethostname()}.", "hetero", KEY))
