"""The observed state of the account: one endpoint, and the resources that deploy made for it."""

from dataclasses import dataclass, field, replace

from mainstay.infra.errors import CommandError
from mainstay.infra.planning import names
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.spec import ROLE_AND_NETWORK, Json, Scaling, Spec


def copies_of(component: Json) -> int:
    """Return the desired copy count of a described inference component."""
    runtime = component.get("RuntimeConfig", {})
    return int(runtime.get("DesiredCopyCount", runtime.get("CurrentCopyCount", 0)))


@dataclass
class Endpoint:
    """An existing endpoint, as SageMaker describes it and as a `Spec`."""

    name: str
    description: Json
    tags: dict[str, str]
    spec: Spec
    release: str  # its config; with an inference component, that component's model
    runs_mainstay: bool  # false for one that was taken over and still, or again, runs its old release
    component: Json | None = None
    registered_scaling: Scaling | None = None  # differs from `spec.scaling` while an update has that saved in tags
    policy_arns: dict[str, str] = field(default_factory=dict)
    config_role_and_network: Json = field(default_factory=dict)  # the role and the network in a config for components

    @property
    def effective_spec(self) -> Spec:
        """Its spec with the role and the network that its instances have, which may not be those of its model."""
        if self.spec.kind != "scale-to-zero":
            return self.spec
        model = {key: value for key, value in self.spec.model.items() if key not in ROLE_AND_NETWORK}
        return replace(self.spec, model=model | self.config_role_and_network)

    @property
    def is_managed(self) -> bool:
        """Whether Mainstay made it or took it over."""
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
        """Whether it or its component has failed, so that it can only be recreated."""
        return "Failed" in (self.status, self.component_status)

    @property
    def copies(self) -> int:
        """The desired copy count of its component; while that is being recreated, the count that it had."""
        if not self.component:
            saved = self.tags.get(names.COPIES, "")
            return int(saved) if saved.isdecimal() else 0
        return copies_of(self.component)


@dataclass
class OwnedResources:
    """What deploy made for an endpoint, by name. These outlast one that failed or was deleted by other means."""

    models: dict[str, Json] = field(default_factory=dict)
    model_tags: dict[str, names.Tags] = field(default_factory=dict)
    configs: dict[str, Json] = field(default_factory=dict)
    alarms: dict[str, Json] = field(default_factory=dict)
    dashboard: str | None = None
    name_conflicts: set[str] = field(default_factory=set)  # named like ours, but without our tag


@dataclass
class AccountState:
    """All that a plan is made from."""

    endpoint_id: EndpointId
    endpoint: Endpoint | None = None
    owned: OwnedResources = field(default_factory=OwnedResources)
    deleted_endpoint: Endpoint | None = None  # read from its backup, if a run stopped before recreating it

    @property
    def latest(self) -> Endpoint | None:
        """The endpoint as it is, or as it was to be recreated."""
        return self.endpoint or self.deleted_endpoint

    def require_no_conflict(self, name: str) -> None:
        """Raise if a resource that Mainstay did not make has this name."""
        if name in self.owned.name_conflicts:
            raise CommandError(
                f"{name} exists without the tag {names.OWNER}={self.endpoint_id.name}: remove it, or tag it"
            )
