"""The coordinator's key-value store, through which ranks find each other."""

from collections.abc import Callable

from lightning_hetero.control.wire import Frame, join, split


class KeyValueStore:
    """Answers the requests of `ControlClient` and `CoordinatorStore`. Each ``on_`` method handles one kind of frame."""

    def __init__(self, send: Callable[[Frame], None]) -> None:
        self._send = send
        self._values: dict[str, bytes] = {}
        self._waiting: dict[str, list[Frame]] = {}
        """The "get" requests that wait for each key."""

    def clear(self) -> None:
        self._values, self._waiting = {}, {}

    def on_set(self, frame: Frame) -> None:
        self._set(frame.fields["key"], frame.body)

    def on_get(self, frame: Frame) -> None:
        """Answer with the values of ``keys``, once all of them are set."""
        keys = frame.fields["keys"]
        if (missing := next((key for key in keys if key not in self._values), None)) is None:
            self._send(frame.reply(body=join(self._values[key] for key in keys)))
        else:
            self._waiting.setdefault(missing, []).append(frame)

    def on_check(self, frame: Frame) -> None:
        self._send(frame.reply([key in self._values for key in frame.fields["keys"]]))

    def on_add(self, frame: Frame) -> None:
        total = int(self._values.get(key := frame.fields["key"], 0)) + frame.fields["amount"]
        self._set(key, b"%d" % total)
        self._send(frame.reply(total))

    def on_compare_set(self, frame: Frame) -> None:
        key, (expected, desired) = frame.fields["key"], split(frame.body)
        if self._values.get(key, b"") == expected:
            self._set(key, desired)
        self._send(frame.reply(body=self._values.get(key, expected)))

    def on_delete(self, frame: Frame) -> None:
        self._send(frame.reply(self._values.pop(frame.fields["key"], None) is not None))

    def on_forget(self, frame: Frame) -> None:
        """Drop the keys that start with one of ``prefixes``, and the requests that wait for such keys."""
        prefixes = tuple(frame.fields["prefixes"])
        self._values = {key: each for key, each in self._values.items() if not key.startswith(prefixes)}
        self._waiting = {key: each for key, each in self._waiting.items() if not key.startswith(prefixes)}

    def on_count(self, frame: Frame) -> None:
        self._send(frame.reply(len(self._values)))

    def _set(self, key: str, value: bytes) -> None:
        self._values[key] = value
        for request in self._waiting.pop(key, ()):
            self.on_get(request)
