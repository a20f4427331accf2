"""Why a pod or a job was placed where it was, evicted, or left waiting."""
