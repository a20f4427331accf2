import pytest

from testbed.certificates import write_self_signed
from testbed.ports import HOST


@pytest.fixture
def tls_files(tmp_path):
    files = tmp_path / "tls.crt", tmp_path / "tls.key"
    write_self_signed(HOST, *files)
    return files
