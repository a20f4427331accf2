"""A scheduler extender that notes the nodes it is offered and refuses them all.

kube-scheduler offers it exactly the nodes that passed its own filters, and then binds nothing.
"""

import json
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from testbed.ports import HOST
from tests.differential.scenarios import key

_REFUSAL = json.dumps({"NodeNames": []}).encode()


@contextmanager
def refusing_extender():
    """Yield its entry for kube-scheduler's configuration, and the first offer for each pod."""
    offers = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            offers.setdefault(key(request["Pod"]), sorted(request["NodeNames"]))
            self.send_response_only(HTTPStatus.OK)
            self.send_header("Content-Length", str(len(_REFUSAL)))
            self.end_headers()
            self.wfile.write(_REFUSAL)

    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}).start()
        url = f"http://{HOST}:{server.server_port}"
        try:
            yield {"urlPrefix": url, "filterVerb": "filter", "nodeCacheCapable": True}, offers
        finally:
            server.shutdown()
