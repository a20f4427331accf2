"""Which of a node's devices a pod gets. `device_model.py`, below the nodes, says what they are."""
