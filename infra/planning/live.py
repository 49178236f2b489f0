"""What was found in the account."""

from dataclasses import dataclass, field, replace

from mainstay.infra.planning import names
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.spec import SHARED, Json, Scaling, Spec


def copies_of(component: Json) -> int:
    """Return how many copies a described component is to have."""
    runtime = component.get("RuntimeConfig", {})
    return int(runtime.get("DesiredCopyCount", runtime.get("CurrentCopyCount", 0)))


@dataclass
class Endpoint:
    name: str
    description: Json
    tags: dict[str, str]
    spec: Spec
    release: str  # its config; with an inference component, that component's model
    runs_mainstay: bool  # false for one that was taken over and still, or again, runs its old release
    component: Json | None = None
    registered: Scaling | None = None  # `spec` has the parked scaling, if there is any
    policy_arns: dict[str, str] = field(default_factory=dict)
    shared: Json = field(default_factory=dict)  # the role and the network in a config for components

    @property
    def in_effect(self) -> Spec:
        """Its spec with the role and the network that its instances have, which may not be those of its model."""
        if self.spec.kind != "scale-to-zero":
            return self.spec
        own = {key: value for key, value in self.spec.model.items() if key not in SHARED}
        return replace(self.spec, model=own | self.shared)

    @property
    def ours(self) -> bool:
        return names.is_ours(self.tags, self.name)

    @property
    def arn(self) -> str:
        return str(self.description["EndpointArn"])

    @property
    def config_name(self) -> str:
        return str(self.description["EndpointConfigName"])

    @property
    def status(self) -> str:
        return str(self.description["EndpointStatus"])

    @property
    def component_status(self) -> str | None:
        return self.component["InferenceComponentStatus"] if self.component else None

    @property
    def has_failed(self) -> bool:
        """Whether it or its component can only be made anew."""
        return "Failed" in (self.status, self.component_status)

    @property
    def copies(self) -> int:
        """How many copies its component is to have; if that is being made anew, how many it had."""
        if not self.component:
            noted = self.tags.get(names.COPIES, "")
            return int(noted) if noted.isdecimal() else 0
        return copies_of(self.component)


@dataclass
class OwnedResources:
    """Ours, by name. These outlast an endpoint that failed or was deleted by other means."""

    models: dict[str, Json] = field(default_factory=dict)
    model_tags: dict[str, names.Tags] = field(default_factory=dict)
    configs: dict[str, Json] = field(default_factory=dict)
    alarms: dict[str, Json] = field(default_factory=dict)
    dashboard: str | None = None
    taken: set[str] = field(default_factory=set)  # named like ours, but without our tag


@dataclass
class Live:
    place: EndpointId
    endpoint: Endpoint | None = None
    around: OwnedResources = field(default_factory=OwnedResources)
    remains: Endpoint | None = None  # of one that was deleted to be made anew, and has not been yet

    @property
    def latest(self) -> Endpoint | None:
        """The endpoint as it is, or as it was to be made anew."""
        return self.endpoint or self.remains
