"""The server's certificate, read again whenever its files change."""

import ssl
from contextlib import suppress
from pathlib import Path

import structlog

from headrace.errors import HeadraceError

logger = structlog.get_logger()


class Certificate:
    def __init__(self, certificate_file: Path, key_file: Path) -> None:
        self._files = certificate_file, key_file
        self._stamps = self._read_stamps()
        self.context = self._load()

    def _read_stamps(self) -> list[tuple[int, int]]:
        with suppress(OSError):
            return [(each.st_ino, each.st_mtime_ns) for each in map(Path.stat, self._files)]
        return []

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            # Without a password, an encrypted key would prompt for one.
            context.load_cert_chain(*self._files, password="")
        except OSError as error:
            raise HeadraceError(
                f"cannot use the certificate {self._files[0]} and the key {self._files[1]}: "
                f"{error.strerror}",
                "Give --tls-cert and --tls-key a matching pair of unencrypted PEM files.",
            ) from None
        context.sni_callback = self._on_handshake
        return context

    def _on_handshake(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        if self._stamps != (stamps := self._read_stamps()):
            self._stamps = stamps
            try:
                self.context = self._load()
                logger.info("loaded a new certificate")
            except HeadraceError as error:
                # Such as between the writing of the two files.
                logger.warning("kept the old certificate", cause=str(error))
        connection.context = self.context
