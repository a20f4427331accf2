from tests.cli.conftest import _own_folder_and_settings, headrace  # noqa: F401 (fixtures)
