# Kafka and Headrace's four roles, scheduling the cluster that a kubeconfig names:
#
#   HEADRACE_UID=$(id -u) docker compose up --build
#
# HEADRACE_KUBECONFIG picks a file other than ~/.kube/config. Only that file is mounted, so if it
# refers to others, as minikube's does, use the output of `kubectl config view --minify --flatten`.
name: headrace

x-role: &role
  build:
    context: .
    dockerfile: deploy/Dockerfile
  # kind and minikube may serve the API on the host's loopback, which no bridge network reaches.
  network_mode: host
  # A kubeconfig is readable by its owner alone.
  user: "${HEADRACE_UID:-1000}"
  environment:
    HEADRACE_LOG: kafka://127.0.0.1:9092
    HEADRACE_KUBECONFIG: /etc/headrace/kubeconfig
  volumes:
    - type: bind
      source: ${HEADRACE_KUBECONFIG:-~/.kube/config}
      target: /etc/headrace/kubeconfig
      read_only: true
      bind:
        # Otherwise a mistyped path becomes an empty folder owned by root.
        create_host_path: false
  read_only: true
  # The Kubernetes client writes a kubeconfig's embedded certificates to temporary files.
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  restart: unless-stopped
  depends_on:
    kafka:
      condition: service_healthy

services:
  kafka:
    image: apache/kafka:4.3.2
    ports:
      # Whoever can write to this broker can bind pods, and it asks for no password.
      - 127.0.0.1:9092:9092
    environment:
      # The volume is formatted with this id, and the broker refuses it under another.
      CLUSTER_ID: TbJxuHxfQumd7OZuDJQayA
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://127.0.0.1:9093
      # The roles and the host's command line both come in through the published port.
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # A topic made by accident would have the default retention, and lose history.
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    volumes:
      - kafka-data:/var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "127.0.0.1:9092"]
      interval: 15s
      timeout: 15s
      start_period: 60s
    restart: unless-stopped

  informer:
    <<: *role
    command: [run, --role, informer]

  processor:
    <<: *role
    command: [run, --role, processor]

  allocator:
    <<: *role
    command: [run, --role, allocator]

  binder:
    <<: *role
    command: [run, --role, binder]

volumes:
  kafka-data:
