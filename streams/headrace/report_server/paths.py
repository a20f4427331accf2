"""Where the API server serves the reports. The kubectl plugin needs nothing else of the server."""

GROUP_VERSION = "reports.headrace.io/v1alpha1"
ROOT = f"/apis/{GROUP_VERSION}"
