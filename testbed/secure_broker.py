"""A broker that wants TLS and a login, and allows nothing without an ACL."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from aiokafka.client import AIOKafkaClient
from aiokafka.protocol.admin import CreateAclsRequest

from testbed.broker import Broker, kafka_broker
from testbed.certificates import write_java_key_store, write_self_signed
from testbed.ports import HOST

PASSWORD = "correct#horse:battery9"
# As `kafka-acls.sh` names them, with their numbers in the protocol.
RESOURCES = {"Topic": 2, "Group": 3}
OPERATIONS = {
    "Read": 3,
    "Write": 4,
    "Create": 5,
    "Delete": 6,
    "Alter": 7,
    "Describe": 8,
    "DescribeConfigs": 10,
}
PREFIXED, ALLOW = 4, 3


@contextmanager
def secure_broker(folder: Path, users: Sequence[str]) -> Iterator[Broker]:
    """`folder` gets tls.crt and tls.key, which serve as the authority and as a client's too.

    The plain listener is the administrator's way in.
    """
    certificate, key, store = (folder / name for name in ("tls.crt", "tls.key", "store.pem"))
    write_self_signed(HOST, certificate, key)
    write_java_key_store(certificate, key, store)
    module = "org.apache.kafka.common.security.scram.ScramLoginModule"
    with kafka_broker(
        protocols=("SASL_SSL", "SSL"),
        settings={
            "listener.security.protocol.map": (
                "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL"
            ),
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": store,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": certificate,
            "listener.name.ssl.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "SCRAM-SHA-512",
            "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": f"{module} required;",
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS;User:CN=headrace-testbed",
        },
        format_options=[
            f"--add-scram=SCRAM-SHA-512=[name={user},password={PASSWORD}]" for user in users
        ],
    ) as broker:
        yield broker


async def allow(broker: Broker, user: str, resource: str, prefix: str, operation: str) -> None:
    client = AIOKafkaClient(bootstrap_servers=broker.address)
    try:
        await client.bootstrap()
        grant = CreateAclsRequest(
            RESOURCES[resource], prefix, PREFIXED, f"User:{user}", "*", OPERATIONS[operation], ALLOW
        )
        ((code, message),) = (await client.send(broker.node_id, grant)).creation_responses
        assert code == 0, message
    finally:
        await client.close()
