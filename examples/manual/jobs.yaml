# The runbook's work: two gangs that fill the H100 nodes, and two that then wait.
apiVersion: v1
kind: Namespace
metadata: {name: vision}
---
apiVersion: v1
kind: Namespace
metadata: {name: speech}
---
apiVersion: scheduling.run.ai/v2alpha2
kind: PodGroup
metadata: {name: train, namespace: vision}
spec: {queue: vision, minMember: 2}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train, namespace: vision}
spec:
  parallelism: 2
  completions: 2
  template:
    metadata:
      labels: {team: vision}
      annotations: {pod-group-name: train, headrace.io/time-limit: 6h}
    spec:
      schedulerName: headrace
      restartPolicy: Never
      containers:
        - name: main
          image: debian:12-slim
          command: [sleep, infinity]
          resources: {limits: {nvidia.com/gpu: 4}}
---
apiVersion: scheduling.run.ai/v2alpha2
kind: PodGroup
metadata: {name: asr, namespace: speech}
spec: {queue: speech, minMember: 2}
---
apiVersion: batch/v1
kind: Job
metadata: {name: asr, namespace: speech}
spec:
  parallelism: 2
  completions: 2
  template:
    metadata:
      labels: {team: speech}
      annotations: {pod-group-name: asr, headrace.io/time-limit: 5h}
    spec:
      schedulerName: headrace
      restartPolicy: Never
      containers:
        - name: main
          image: debian:12-slim
          command: [sleep, infinity]
          resources: {limits: {nvidia.com/gpu: 4}}
---
apiVersion: scheduling.run.ai/v2alpha2
kind: PodGroup
metadata: {name: sweep, namespace: vision}
spec: {queue: vision, minMember: 2}
---
apiVersion: batch/v1
kind: Job
metadata: {name: sweep, namespace: vision}
spec:
  parallelism: 2
  completions: 2
  template:
    metadata:
      labels: {team: vision}
      annotations: {pod-group-name: sweep, headrace.io/time-limit: 8h}
    spec:
      schedulerName: headrace
      restartPolicy: Never
      containers:
        - name: main
          image: debian:12-slim
          command: [sleep, infinity]
          resources: {limits: {nvidia.com/gpu: 2}}
---
apiVersion: scheduling.run.ai/v2alpha2
kind: PodGroup
metadata: {name: tts, namespace: speech}
spec: {queue: speech, minMember: 2}
---
apiVersion: batch/v1
kind: Job
metadata: {name: tts, namespace: speech}
spec:
  parallelism: 2
  completions: 2
  template:
    metadata:
      labels: {team: speech}
      annotations: {pod-group-name: tts, headrace.io/time-limit: 12h}
    spec:
      schedulerName: headrace
      restartPolicy: Never
      containers:
        - name: main
          image: debian:12-slim
          command: [sleep, infinity]
          resources: {limits: {nvidia.com/gpu: 4}}
