"""The log of the optimizers."""

import logging

logger = logging.getLogger("apiary.training")


def show_progress() -> None:
    """Makes the lines about rounds and epochs visible, as far as the program has not set its logging up otherwise."""
    if logger.level == logging.NOTSET and logging.getLogger("apiary").level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(_FallbackHandler())


class _FallbackHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes to the standard error, until the program has handlers of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger("apiary").hasHandlers():
            super().emit(record)
