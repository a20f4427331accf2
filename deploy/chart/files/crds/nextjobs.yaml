apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nextjobs.headrace.io
spec:
  group: headrace.io
  scope: Cluster
  names: {kind: NextJob, listKind: NextJobList, plural: nextjobs, singular: nextjob}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Job, type: string, jsonPath: .spec.job}
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, jsonPath: .status.message, priority: 1}
      schema:
        openAPIV3Schema:
          description: Puts a waiting job ahead of all others. Nobody is evicted for that.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [job]
              properties:
                job:
                  description: Its namespace/name, as `headrace explain` takes it.
                  type: string
                  maxLength: 506
                  pattern: '^[^/\s]+/[^/\s]+$'
                  # It holds only for a job that was there when the NextJob was made.
                  x-kubernetes-validations:
                    - rule: self == oldSelf
                      message: job cannot be changed; make another NextJob
            status:
              type: object
              properties:
                phase:
                  description: Waiting, Started, NotFound or Invalid.
                  type: string
                message: {type: string}
