import pytest

from headrace.errors import HeadraceError
from headrace.kube.api import connect
from headrace.kube.permissions import BINDER_PERMISSIONS, INFORMER_PERMISSIONS, require


@pytest.mark.parametrize(
    ("needed", "named"),
    [(INFORMER_PERMISSIONS, "list, watch nodes"), (BINDER_PERMISSIONS, "create pods/binding")],
)
async def test_each_role_names_what_it_lacks(plane, needed, named):
    async with connect(str(plane.kubeconfig_for("nobody")), None) as client:
        with pytest.raises(HeadraceError, match=f"lacks permission to {named};"):
            await require(client, needed)
