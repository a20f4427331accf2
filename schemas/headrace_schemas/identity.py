"""How objects are named."""

from headrace_schemas.base import Model


class Listed(Model):
    name: str
    uid: str

    @property
    def key(self) -> str:
        """What identifies the object among those of its collection that exist now."""
        return self.name

    @property
    def collection(self) -> str:
        """The objects that it is listed and watched with. Other events call this its `kind`."""
        return type(self).__name__


class Namespaced(Listed):
    namespace: str

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"
