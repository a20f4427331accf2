"""TLS material, made without openssl or keytool."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import pkcs12


def write_self_signed(address: str, certificate_file: Path, key_file: Path) -> None:
    """Write a server certificate for an IP address that is also its own authority."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "headrace-testbed")])
    addresses = x509.SubjectAlternativeName([x509.IPAddress(ip_address(address))])
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(hours=1))
        .not_valid_after(now + timedelta(days=7))
        .add_extension(addresses, critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    certificate_file.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    key_file.write_bytes(
        key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
    )


def write_java_trust_store(pem_bundle: Path, store: Path) -> None:
    authorities = x509.load_pem_x509_certificates(pem_bundle.read_bytes())
    entries = [
        pkcs12.PKCS12Certificate(authority, f"authority-{index}".encode())
        for index, authority in enumerate(authorities)
    ]
    store.write_bytes(pkcs12.serialize_java_truststore(entries, serialization.NoEncryption()))


def write_java_key_store(certificate_file: Path, key_file: Path, store: Path) -> None:
    """Java reads only PKCS #8, and the API server finds no public key in that."""
    key = serialization.load_pem_private_key(key_file.read_bytes(), None)
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    store.write_bytes(pem + certificate_file.read_bytes())
