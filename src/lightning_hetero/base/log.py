"""The package's logger. Its messages go to standard error, each starting with "hetero: "."""

import logging
import sys


class _StderrHandler(logging.Handler):
    """Looks ``sys.stderr`` up for each message, since notebooks and progress bars replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"hetero: {self.format(record)}", file=sys.stderr, flush=True)


logger = logging.getLogger("lightning_hetero")
logger.setLevel(logging.INFO)
logger.addHandler(_StderrHandler())
logger.propagate = False
