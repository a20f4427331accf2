"""TLS and SASL for Kafka, from the file that `--kafka-config` names.

Messages here name lines and keys but never values, since any of them could be a password.
"""

import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace.errors import HeadraceError

MAX_FILE_BYTES = 64 * 2**10
PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
KEYS = (
    "security.protocol",
    "sasl.mechanism",
    "sasl.username",
    "sasl.password",
    "ssl.ca.location",
    "ssl.certificate.location",
    "ssl.key.location",
    "ssl.key.password",
)

_ALIASES = {"sasl.mechanisms": "sasl.mechanism"}
# Safe to show: it is one of Kafka's own settings, and not a stray piece of a secret.
_KAFKA_KEY = re.compile(r"(ssl|sasl|security|bootstrap|client|group|session)(\.[a-z]+)+")
_REMEDY = "See docs/security.md for the keys of --kafka-config."


@dataclass(frozen=True, slots=True)
class Security:
    protocol: str = "PLAINTEXT"
    tls: ssl.SSLContext | None = None
    mechanism: str = "PLAIN"
    username: str | None = None
    password: str | None = field(default=None, repr=False)

    def client_options(self) -> dict[str, Any]:
        return {
            "security_protocol": self.protocol,
            "ssl_context": self.tls,
            "sasl_mechanism": self.mechanism,
            "sasl_plain_username": self.username,
            "sasl_plain_password": self.password,
        }


_in_use = Security()
_config_file: str | None = None


def use_config(file: str | None) -> None:
    """A process speaks to one Kafka cluster, so every client that it makes from now on follows."""
    global _in_use, _config_file
    _config_file = file
    _in_use = Security() if file is None else read_config(_expanded(file))


def config_file() -> str | None:
    """For a child process to follow too."""
    return _config_file


def in_use() -> Security:
    return _in_use


def read_config(file: Path) -> Security:
    settings = _settings(file)
    protocol = _one_of(PROTOCOLS, "security.protocol", settings, file)
    for key in settings:
        # Ignoring them could send a password, or the cluster's history, in the clear.
        if (family := key.partition(".")[0].upper()) != "SECURITY" and family not in protocol:
            raise HeadraceError(f"{file}: {key} has no effect with {protocol}", _REMEDY)
    tls = _tls(settings, file) if "SSL" in protocol else None
    if "SASL" not in protocol:
        return Security(protocol, tls)
    mechanism = _one_of(MECHANISMS, "sasl.mechanism", settings, file)
    for key in ("sasl.username", "sasl.password"):
        if key not in settings:
            raise HeadraceError(f"{file}: {protocol} needs {key}", _REMEDY)
    return Security(protocol, tls, mechanism, settings["sasl.username"], settings["sasl.password"])


def _one_of(choices: tuple[str, ...], key: str, settings: dict[str, str], file: Path) -> str:
    if (chosen := settings.get(key, "").upper()) not in choices:
        raise HeadraceError(
            f"{file}: {key} must be one of {', '.join(choices)}, with no quotes or comment", _REMEDY
        )
    return chosen


def _tls(settings: dict[str, str], file: Path) -> ssl.SSLContext:
    def path(key: str) -> Path | None:
        if key not in settings:
            return None
        # Path's own raises for a name that is too long, such as a pasted key, and would show it.
        if not os.path.isfile(found := file.parent / _expanded(settings[key])):  # noqa: PTH113
            raise HeadraceError(f"{file}: {key} names no file", "Paths start at its own folder.")
        return found

    authority, certificate, key = (
        path(f"ssl.{name}.location") for name in ("ca", "certificate", "key")
    )
    for name in ("ssl.key.location", "ssl.key.password"):
        if name in settings and not certificate:
            raise HeadraceError(f"{file}: {name} needs ssl.certificate.location", _REMEDY)
    try:
        context = ssl.create_default_context(cafile=authority)
        if certificate:
            # Without a password, OpenSSL would ask for one at the terminal.
            context.load_cert_chain(certificate, key, settings.get("ssl.key.password", ""))
    except (OSError, ValueError) as error:
        raise HeadraceError(
            f"{file}: its certificates or key cannot be read ({error.args[-1]})",
            "Give PEM files, and ssl.key.password if the key has one.",
        ) from None
    return context


def _expanded(name: str) -> Path:
    """Path's own raises for `~nobody`."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def _settings(file: Path) -> dict[str, str]:
    settings: dict[str, str] = {}
    for number, line in enumerate(_text(file).split("\n"), 1):
        written, equals, value = (part.strip() for part in line.partition("="))
        if not line.strip() or written.startswith(("#", "!")):
            continue
        key, where = _ALIASES.get(written, written), f"{file}, line {number}"
        if not equals:
            raise HeadraceError(f"{where}: expected key=value", _REMEDY)
        if key not in KEYS:
            shown = key if _KAFKA_KEY.fullmatch(key) else "this key"
            raise HeadraceError(f"{where}: {shown} is not supported", _REMEDY)
        if key in settings:
            raise HeadraceError(f"{where}: {key} is set twice", "Keep one of them.")
        if value:
            settings[key] = value
    return settings


def _text(file: Path) -> str:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise HeadraceError(
            f"cannot read {file}: {error.strerror}", "Check --kafka-config."
        ) from None
    except UnicodeError:
        raise HeadraceError(f"{file} is not UTF-8 text", "Save it as UTF-8.") from None
    if len(text) > MAX_FILE_BYTES:
        raise HeadraceError(f"{file} is over the limit of 64 KiB", "Check --kafka-config.")
    return text
