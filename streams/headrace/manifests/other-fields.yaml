# The field names that kubernetes-fields.yaml lacks. A row is a type and its fields. A field that
# holds fields names their type, as in spec=PodSpec, with [] for a list and {} for a mapping with
# free keys. Nothing below any other field is checked. A row whose name is taken adds to that type.
#
# A kind from a CRD has apiVersion, kind, metadata, spec and status. Its spec is checked if there is
# a row named after its kind and group.

List: apiVersion kind metadata=ListMeta items

# Kubernetes has dropped these.
ObjectMeta: clusterName
PodSpec: workloadRef=WorkloadReference

# Headrace
QueuePolicy.headrace.io: budget=QueueBudget models={}ModelAllowance namespaceSelector=LabelSelector
  namespaces order paused resources={}ResourceLimit
QueueBudget: gpuHours per
ModelAllowance: limit quota
ResourceLimit: limit
Reservation.headrace.io: count end nodeSelector nodes queues start
NextJob.headrace.io: job

# KAI-Scheduler
Queue.scheduling.run.ai: displayName parentQueue preemptMinRuntime priority reclaimMinRuntime
  resources=QueueResources
QueueResources: gpu=QueueResource cpu=QueueResource memory=QueueResource
QueueResource: limit overQuotaWeight quota
Topology.kai.scheduler: levels=[]TopologyLevel
TopologyLevel: alias nodeLabel
PodGroup.scheduling.run.ai: backoffLimit completions markUnschedulable minMember minSubGroup
  parallelism preemptibility preemptionDelay priorityClassName queue schedulingBackoff
  stalenessGracePeriod subGroups=[]SubGroup topologyConstraint=TopologyConstraint
SubGroup: minMember minSubGroup name parent topologyConstraint=TopologyConstraint
TopologyConstraint: preferredTopologyLevel requiredTopologyLevel topology

# scheduler-plugins and Volcano
PodGroup.scheduling.x-k8s.io: minMember minResources scheduleTimeoutSeconds
PodGroup.scheduling.volcano.sh: minMember minResources minTaskMember
  networkTopology=NetworkTopology priorityClassName queue subGroupPolicy
NetworkTopology: highestTierAllowed highestTierName mode

# Kubernetes' own gangs, in all their versions
PodGroup.scheduling.k8s.io: disruptionMode=alpha3WorkloadPodGroupDisruptionMode
  parentCompositePodGroupName podGroupTemplateRef preemptionPolicy priority priorityClassName
  resourceClaims schedulingConstraints=alpha3WorkloadPodGroupSchedulingConstraints
  schedulingPolicy=alpha3WorkloadPodGroupSchedulingPolicy workloadRef
Workload.scheduling.k8s.io: compositePodGroupTemplates controllerRef podGroups=[]ListedPodGroup
  podGroupTemplates
ListedPodGroup: name policy=alpha3WorkloadPodGroupSchedulingPolicy
WorkloadReference: name podGroup podGroupReplicaKey

# Kubeflow
PyTorchJob.kubeflow.org: elasticPolicy=ElasticPolicy nprocPerNode pytorchReplicaSpecs={}ReplicaSpec
  runPolicy=RunPolicy
TFJob.kubeflow.org: enableDynamicWorker runPolicy=RunPolicy successPolicy
  tfReplicaSpecs={}ReplicaSpec
XGBoostJob.kubeflow.org: runPolicy=RunPolicy xgbReplicaSpecs={}ReplicaSpec
JAXJob.kubeflow.org: jaxReplicaSpecs={}ReplicaSpec runPolicy=RunPolicy
PaddleJob.kubeflow.org: elasticPolicy=ElasticPolicy paddleReplicaSpecs={}ReplicaSpec
  runPolicy=RunPolicy
MXJob.kubeflow.org: jobMode mxReplicaSpecs={}ReplicaSpec runPolicy=RunPolicy
MPIJob.kubeflow.org: cleanPodPolicy launcherCreationPolicy mainContainer mpiImplementation
  mpiReplicaSpecs={}ReplicaSpec runLauncherAsWorker runPolicy=RunPolicy slotsPerWorker
  sshAuthMountPath
ReplicaSpec: replicas restartPolicy template=PodTemplateSpec
ElasticPolicy: maxReplicas maxRestarts metrics minReplicas nProcPerNode rdzvBackend rdzvConf
  rdzvHost rdzvId rdzvPort standalone
RunPolicy: activeDeadlineSeconds backoffLimit cleanPodPolicy managedBy
  schedulingPolicy=SchedulingPolicy suspend ttlSecondsAfterFinished
SchedulingPolicy: minAvailable minResources priorityClass queue scheduleTimeoutSeconds

# KubeRay. KAI-Scheduler spells suspend as suspended.
RayCluster.ray.io: authOptions autoscalerOptions enableInTreeAutoscaling gcsFaultToleranceOptions
  headGroupSpec=HeadGroupSpec headServiceAnnotations historyServerOptions managedBy networkPolicy
  rayVersion suspend tlsOptions upgradeStrategy workerGroupSpecs=[]WorkerGroupSpec
HeadGroupSpec: enableIngress headService ingressOptions labels rayStartParams replicas resources
  serviceType template=PodTemplateSpec
WorkerGroupSpec: groupName idleTimeoutSeconds labels maxReplicas minReplicas numOfHosts priority
  rayStartParams replicas resources scaleStrategy suspend suspended template=PodTemplateSpec

# JobSet
JobSet.jobset.x-k8s.io: coordinator failurePolicy managedBy network replicatedJobs=[]ReplicatedJob
  startupPolicy=StartupPolicy successPolicy suspend ttlSecondsAfterFinished volumeClaimPolicies
ReplicatedJob: dependsOn groupName name replicas template=JobTemplateSpec
StartupPolicy: startupPolicyOrder

# LeaderWorkerSet
LeaderWorkerSet.leaderworkerset.x-k8s.io: leaderWorkerTemplate=LeaderWorkerTemplate networkConfig
  replicas rolloutStrategy startupPolicy
LeaderWorkerTemplate: leaderTemplate=PodTemplateSpec persistentVolumeClaimRetentionPolicy
  restartPolicy size subGroupPolicy volumeClaimTemplates workerTemplate=PodTemplateSpec
