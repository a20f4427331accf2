"""Real Kafka and Kubernetes servers on loopback, for the tests and the benchmarks."""
