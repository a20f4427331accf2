"""What CSI drivers publish, and the in-tree disks that they have taken over."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, StrictBool

from headrace.kube.objects.metadata import DEFAULT_NAMESPACE, Int32, Metadata, Name
from headrace.kube.objects.quantities import Milli, whole_units
from headrace.kube.objects.selectors import LabelSelector, label_selector
from headrace.kube.objects.validation import Findings, Raw, Reading, Shape, validate, within_limit
from headrace_schemas import CSIDriver, CSINode, CSIStorageCapacity, InlineDisk, VolumeAttachment

# The in-tree plugins whose disks kube-scheduler counts against a CSI driver's limit.
MIGRATED_TO = {
    "kubernetes.io/aws-ebs": (_EBS := "ebs.csi.aws.com"),
    "kubernetes.io/azure-disk": (_AZURE := "disk.csi.azure.com"),
    "kubernetes.io/cinder": (_CINDER := "cinder.csi.openstack.org"),
    "kubernetes.io/gce-pd": (_GCE := "pd.csi.storage.gke.io"),
    "kubernetes.io/portworx-volume": (_PORTWORX := "pxd.portworx.com"),
}


class DiskById(Shape):
    volume_id: str = Field(alias="volumeID")


class AzureDisk(Shape):
    disk_uri: str = Field(alias="diskURI")


class GceDisk(Shape):
    pd_name: str
    read_only: StrictBool = False


class IscsiDisk(Shape):
    iqn: str
    read_only: StrictBool = False


class RbdImage(Shape):
    monitors: tuple[Name, ...]
    pool: Name = ""
    image: Name
    read_only: StrictBool = False


class DiskSources(Shape):
    """They are spelled alike in a pod's volume and in a PersistentVolume."""

    aws_elastic_block_store: DiskById | None = None
    azure_disk: AzureDisk | None = None
    cinder: DiskById | None = None
    gce_persistent_disk: GceDisk | None = None
    iscsi: IscsiDisk | None = None
    portworx_volume: DiskById | None = None
    rbd: RbdImage | None = None

    def disks(self) -> Iterator[InlineDisk]:
        if ebs := self.aws_elastic_block_store:
            # It may be written as aws://ZONE/ID.
            yield InlineDisk(driver=_EBS, handle=ebs.volume_id.rpartition("/")[2], exclusive=True)
        if azure := self.azure_disk:
            yield InlineDisk(driver=_AZURE, handle=azure.disk_uri)
        if cinder := self.cinder:
            yield InlineDisk(driver=_CINDER, handle=cinder.volume_id)
        if gce := self.gce_persistent_disk:
            yield InlineDisk(driver=_GCE, handle=gce.pd_name, exclusive=not gce.read_only)
        if iscsi := self.iscsi:
            yield InlineDisk(handle=iscsi.iqn, exclusive=not iscsi.read_only)
        if portworx := self.portworx_volume:
            yield InlineDisk(driver=_PORTWORX, handle=portworx.volume_id)
        if rbd := self.rbd:
            # Two images of one name are the same if they have any monitor in common.
            for monitor in rbd.monitors:
                handle = f"{monitor}:{rbd.pool or 'rbd'}/{rbd.image}"
                yield InlineDisk(handle=handle, exclusive=not rbd.read_only)


class DriverLimit(Shape):
    count: Annotated[Int32, Field(ge=0)] | None = None


class NodeDriver(Shape):
    name: Name
    allocatable: DriverLimit = DriverLimit()


class CSINodeSpec(Shape):
    drivers: tuple[NodeDriver, ...] = ()


class DriverSpec(Shape):
    storage_capacity: StrictBool = False


class RawCapacity(Shape):
    metadata: Metadata
    storage_class_name: Name = ""
    node_topology: LabelSelector | None = None
    capacity: Milli | None = None
    maximum_volume_size: Milli | None = None


class AttachmentSource(Shape):
    persistent_volume_name: Name = ""


class AttachmentSpec(Shape):
    attacher: Name = ""
    node_name: Name = ""
    source: AttachmentSource = AttachmentSource()


def read_csi_node(raw: Raw) -> Reading:
    findings = Findings()
    metadata = validate(Metadata, raw, findings, "metadata")
    drivers = validate(CSINodeSpec, raw, findings, "spec").drivers
    limits = {d.name: d.allocatable.count for d in drivers if d.allocatable.count is not None}
    slim = CSINode(
        name=metadata.name,
        uid=metadata.uid,
        attach_limits=dict(sorted(limits.items())),
        problem=findings.any_fault,
    )
    return within_limit(slim, slim.problem, lambda why: [{"attach_limits": {}, "problem": why}])


def read_csi_driver(raw: Raw) -> Reading:
    findings = Findings()
    metadata = validate(Metadata, raw, findings, "metadata")
    publishes = validate(DriverSpec, raw, findings, "spec").storage_capacity
    problem = findings.any_fault
    slim = CSIDriver(
        name=metadata.name, uid=metadata.uid, publishes_capacity=publishes or bool(problem)
    )
    return Reading(slim, problem)


def read_capacity(raw: Raw) -> Reading:
    findings = Findings()
    found = validate(RawCapacity, raw, findings)
    topology = label_selector(found.node_topology, "nodeTopology", findings)
    largest = found.capacity if found.maximum_volume_size is None else found.maximum_volume_size
    problem = findings.any_fault
    slim = CSIStorageCapacity(
        namespace=found.metadata.namespace or DEFAULT_NAMESPACE,
        name=found.metadata.name,
        uid=found.metadata.uid,
        storage_class=found.storage_class_name,
        topology=None if problem else topology,
        largest_bytes=whole_units(largest or 0),
    )
    return within_limit(slim, problem, lambda _: [{"topology": None}])


def read_attachment(raw: Raw) -> Reading:
    findings = Findings()
    metadata = validate(Metadata, raw, findings, "metadata")
    spec = validate(AttachmentSpec, raw, findings, "spec")
    slim = VolumeAttachment(
        name=metadata.name,
        uid=metadata.uid,
        node=spec.node_name,
        driver=spec.attacher,
        volume=spec.source.persistent_volume_name or None,
    )
    return Reading(slim, findings.any_fault)
