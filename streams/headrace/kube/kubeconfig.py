"""Kubeconfig files, merged as kubectl merges them, to the one context that is in use.

A field of that context, its cluster or its user is either honoured or refused by name, since one
that is passed over could change who we are or whom we trust. No message quotes a value.

`kubernetes.config` would pass over such fields, take `current-context` from the last file and not
the first, and fail on a file that is empty.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from headrace.kube.documents import closest, read_mapping
from headrace.kube.objects.validation import quote

MAX_KUBECONFIG_BYTES = 16 * 2**20

_LIKENESS = 0.7
_Files = Mapping[Path, Mapping[object, object]]


def _beside_the_file(name: str, info: ValidationInfo) -> str:
    return str(Path(info.context or "", name))


def _program(name: str, info: ValidationInfo) -> str:
    """A bare name is sought in PATH."""
    return _beside_the_file(name, info) if "/" in name else name


def _one_line(text: str) -> str:
    if not text.strip().isprintable():
        raise ValueError("should be one line of text")
    return text.strip()


def _web_address(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme.startswith("socks"):
        raise ValueError("names a SOCKS proxy, and only HTTP and HTTPS proxies are supported")
    if parts.scheme not in ("https", "http") or not parts.hostname:
        raise ValueError("should be an address that starts with https:// or http://")
    return url


_File = Annotated[str, AfterValidator(_beside_the_file)]
_Header = Annotated[str, AfterValidator(_one_line)]
_Url = Annotated[str, AfterValidator(_web_address)]


class _Section(BaseModel):
    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"), frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        # To kubectl, an empty field is an absent one.
        stated = {key: value for key, value in given.items() if value not in (None, "", [], {})}
        for key in stated:
            if key not in cls.names():
                raise ValueError(_unknown(str(key), cls.names()))
        return stated

    @classmethod
    def names(cls) -> list[str]:
        return [str(field.alias) for field in cls.model_fields.values()]

    def as_written(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True, exclude_defaults=True)


class Context(_Section):
    cluster: str
    user: str = ""
    namespace: str = "default"
    extensions: object = None


class Extension(_Section):
    name: str
    extension: object = None


class Cluster(_Section):
    server: _Url
    tls_server_name: str = ""
    insecure_skip_tls_verify: bool = False
    certificate_authority: _File = ""
    certificate_authority_data: str = ""
    proxy_url: _Url = ""
    disable_compression: bool = False
    """We never ask for compression."""
    extensions: tuple[Extension, ...] = ()
    api_version: str = ""
    """Long without meaning, but some installers still write it."""

    @model_validator(mode="after")
    def _one_way_to_trust(self) -> Self:
        _at_most_one(
            self, "certificate-authority", "certificate-authority-data", "insecure-skip-tls-verify"
        )
        return self


class Variable(_Section):
    name: str
    value: str = ""


class Exec(_Section):
    command: Annotated[str, AfterValidator(_program)]
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    api_version: str = Field(alias="apiVersion")
    install_hint: str = Field("", alias="installHint")
    provide_cluster_info: bool = Field(False, alias="provideClusterInfo")
    interactive_mode: Literal["Never", "IfAvailable", "Always"] = Field(
        "IfAvailable", alias="interactiveMode"
    )


class AuthProvider(_Section):
    name: Literal["oidc", "gcp"]
    config: dict[str, str] = Field(default_factory=dict)


class User(_Section):
    client_certificate: _File = ""
    client_certificate_data: str = ""
    client_key: _File = ""
    client_key_data: str = ""
    token: _Header = ""
    token_file: _File = Field("", alias="tokenFile")
    username: str = ""
    password: str = ""
    auth_provider: AuthProvider | None = None
    exec: Exec | None = None
    as_user: _Header = Field("", alias="as")
    as_uid: _Header = ""
    as_groups: tuple[_Header, ...] = ()
    as_user_extra: dict[str, tuple[_Header, ...]] = Field(default_factory=dict)
    extensions: object = None

    @property
    def has_certificate(self) -> bool:
        return bool(self.client_certificate or self.client_certificate_data)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _at_most_one(self, "client-certificate", "client-certificate-data")
        _at_most_one(self, "client-key", "client-key-data")
        _at_most_one(self, "token", "username")
        _at_most_one(self, "exec", "auth-provider")
        if self.has_certificate != bool(self.client_key or self.client_key_data):
            raise ValueError("has only one of client-certificate and client-key")
        if bool(self.username) != bool(self.password):
            raise ValueError("has only one of username and password")
        if (self.as_uid or self.as_groups or self.as_user_extra) and not self.as_user:
            raise ValueError("has as-uid, as-groups or as-user-extra, but names no user in as")
        return self


_SECTIONS: dict[str, type[_Section]] = {"context": Context, "cluster": Cluster, "user": User}
_SectionT = TypeVar("_SectionT", bound=_Section)


def read_context(paths: Sequence[Path], name: str | None) -> tuple[str, Context, Cluster, User]:
    """The first file to name a thing defines it. Raises `ValueError` or `HeadraceError`."""
    files = {
        path: read_mapping(str(path), MAX_KUBECONFIG_BYTES, "") for path in paths if path.exists()
    }
    if not files:
        raise ValueError("there is no such file")
    currents = (str(content.get("current-context") or "") for content in files.values())
    name = name or next(filter(None, currents), None)
    if not name:
        raise ValueError("it has no current-context, and no --context is given")
    context = _section(files, "context", name, Context)
    cluster = _section(files, "cluster", context.cluster, Cluster)
    user = _section(files, "user", context.user, User) if context.user else User()
    return name, context, cluster, user


def _section(files: _Files, sort: str, name: str, shape: type[_SectionT]) -> _SectionT:
    title = f"the {sort} {quote(name)}"
    for path, content in files.items():
        listed = content.get(f"{sort}s") or []
        if not (isinstance(listed, list) and all(isinstance(each, dict) for each in listed)):
            raise ValueError(f"{sort}s should be a list of mappings")
        found = [each for each in listed if str(each.get("name")) == name]
        if len(found) > 1:
            raise ValueError(f"{title} is defined twice in {path}")
        for entry in found:
            for key in sorted(map(str, entry.keys() - {"name", sort})):
                raise ValueError(f"{title} {_unknown(key, ['name', sort])}")
            try:
                return shape.model_validate(entry.get(sort) or {}, context=path.absolute().parent)
            except ValidationError as failure:
                raise ValueError(_describe(title, failure)) from None
    raise ValueError(f"{title} is not defined")


def _describe(title: str, failure: ValidationError) -> str:
    error = failure.errors()[0]
    complaint = {
        "missing": "is missing",
        "model_type": "should be a mapping",
        "dict_type": "should be a mapping",
        "tuple_type": "should be a list",
    }.get(error["type"]) or error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    field = ".".join(map(str, error["loc"]))
    return f"in {title}, {field} {complaint}" if field else f"{title} {complaint}"


def _unknown(key: str, known: Sequence[str]) -> str:
    home = next((sort for sort, shape in _SECTIONS.items() if key in shape.names()), None)
    meant = closest(key, known, _LIKENESS)
    hint = f", which belongs under {home}:" if home else f" (is it {meant}?)" if meant else ""
    # Without a space after its colon, a secret is part of the key.
    return f"has the unknown field {quote(key.partition(':')[0])}{hint}"


def _at_most_one(section: _Section, *names: str) -> None:
    stated = [name for name in names if name in section.as_written()]
    if len(stated) > 1:
        raise ValueError(f"has both {stated[0]} and {stated[1]}")
