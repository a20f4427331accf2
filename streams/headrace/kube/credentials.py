"""Keeping a way into the API server while tokens and certificates rotate.

The `kubernetes` package would not read a token file again, renew a certificate or heed a 401, and
it would run an exec plugin on the event loop.
"""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor

import structlog

from headrace.errors import HeadraceError
from headrace.kube.exec_plugin import PLUGIN_HUNG_S
from headrace.kube.kubeconfig import Access, Kubeconfig

# The kubelet replaces a token after 48 minutes, and the old one may be honoured for long after.
MAX_AGE_S = 300
MIN_PAUSE_S = 2
PLUGIN_PATIENCE_S = 30

logger = structlog.get_logger()


class Credentials:
    def __init__(self, kubeconfig: Kubeconfig) -> None:
        self._kubeconfig, self._access = kubeconfig, kubeconfig.load()
        self._loaded_at = asyncio.get_running_loop().time()
        self._refused_at = -math.inf
        self._renewal: asyncio.Task[None] | None = None

    def current(self) -> Access:
        """Never waits: ageing credentials serve while new ones are fetched."""
        if asyncio.get_running_loop().time() - self._loaded_at > MAX_AGE_S:
            self._start_renewal()
        return self._access

    async def replace(self, refused: Access) -> bool:
        """Return whether there are newer ones to try."""
        now = asyncio.get_running_loop().time()
        if self._access is refused and now - self._refused_at > MIN_PAUSE_S:
            self._refused_at = now
            self._start_renewal()
        if self._access is refused and self._renewal:
            await asyncio.wait([self._renewal], timeout=PLUGIN_PATIENCE_S)
        return self._access is not refused

    def _start_renewal(self) -> None:
        self._renewal = self._renewal or asyncio.create_task(self._renew())

    async def _renew(self) -> None:
        # The loop's own few threads also resolve names, so none of them may be left hanging.
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1)
        try:
            async with asyncio.timeout(PLUGIN_HUNG_S):
                renewed = await loop.run_in_executor(thread, self._kubeconfig.load)
            if renewed.host != self._access.host:
                raise HeadraceError("the kubeconfig names another server now", "Restart to move.")
            self._access = renewed
        except (HeadraceError, TimeoutError) as error:
            cause = str(error) or "the credential plugin did not answer"
            logger.warning("the credentials were not renewed", cause=cause)
        finally:
            thread.shutdown(wait=False)
            self._loaded_at, self._renewal = loop.time(), None
