"""The file of `--kafka-config`."""

import pytest

from headrace.errors import HeadraceError
from headrace.log.kafka_security import MAX_FILE_BYTES, Security, read_config

SECRET = "s3cr=t#x"
LOGIN = f"""security.protocol=SASL_PLAINTEXT
sasl.mechanism=SCRAM-SHA-512
sasl.username=headrace
sasl.password={SECRET}
"""
TLS = "security.protocol=SSL\n"


def read(tmp_path, content):
    file = tmp_path / "kafka.properties"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_config(file)


@pytest.mark.parametrize(
    "content",
    [
        LOGIN,
        LOGIN.rstrip(),
        LOGIN.encode("utf-8-sig"),
        LOGIN.replace("\n", " \r\n"),
        "# Ours\n\n! and only ours\n" + LOGIN.replace("protocol=", "protocol = "),
        LOGIN.replace("SASL_PLAINTEXT", "sasl_plaintext").replace("mechanism", "mechanisms"),
        LOGIN + "ssl.ca.location=\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    security = read(tmp_path, content)

    assert security == Security("SASL_PLAINTEXT", None, "SCRAM-SHA-512", "headrace", SECRET)
    assert SECRET not in repr(security)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "security.protocol must be one of"),
        (LOGIN.replace("SASL_PLAINTEXT", "PLAINTEXT"), "sasl.mechanism has no effect with PLAIN"),
        (LOGIN + "ssl.ca.location=ca.pem", "ssl.ca.location has no effect with SASL_PLAINTEXT"),
        (LOGIN.replace("SCRAM-SHA-512", SECRET), "sasl.mechanism must be one of"),
        (LOGIN.replace("=headrace", "="), "needs sasl.username"),
        (LOGIN + f"sasl.password={SECRET}", "line 5: sasl.password is set twice"),
        (LOGIN + f"sasl.jaas.config={SECRET}", "line 5: sasl.jaas.config is not supported"),
        (LOGIN + SECRET, "line 5: this key is not supported"),
        (LOGIN + "s3cr", "line 5: expected key=value"),
        (LOGIN.encode("utf-16"), "not UTF-8"),
        (LOGIN + "#" * MAX_FILE_BYTES, "over the limit"),
        (TLS + f"ssl.ca.location={SECRET}", "ssl.ca.location names no file"),
        (TLS + "ssl.ca.location=kafka.properties", "certificates or key cannot be read"),
        (TLS + "ssl.key.location=kafka.properties", "needs ssl.certificate.location"),
        (TLS + f"ssl.key.password={SECRET}", "password needs ssl.certificate.location"),
        (TLS + f"ssl.ca.location=~{SECRET}/ca.pem", "ssl.ca.location names no file"),
        (TLS + f"ssl.key.location={SECRET * 200}", "ssl.key.location names no file"),
        (
            TLS + f"ssl.certificate.location=kafka.properties\nssl.key.password={SECRET * 200}",
            "certificates or key cannot be read",
        ),
        ('security.protocol="SSL"', "no quotes"),
    ],
    ids=lambda each: str(each)[-30:],
)
def test_a_fault_is_named_and_no_value_is_shown(tmp_path, content, cause):
    with pytest.raises(HeadraceError, match=cause) as raised:
        read(tmp_path, content)

    assert "s3cr" not in str(raised.value).removeprefix(str(tmp_path))
