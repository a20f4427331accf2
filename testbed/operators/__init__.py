"""The real JobSet, LeaderWorkerSet and KubeRay controllers, and the suite that runs them."""
