"""The SageMaker model of a transform job, from the options and with the checks of `mainstay deploy`."""

import argparse
import hashlib
import json

import botocore.session

from mainstay.infra.aws import models, observe, preflight, role_grants, uploads
from mainstay.infra.aws.session import Aws
from mainstay.infra.batch.records import DIGEST_CHARACTERS
from mainstay.infra.commands import checks, migrate, secret_variables
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import overrides, secrets, sizing, transform, variables
from mainstay.infra.planning.overrides import Overrides
from mainstay.infra.planning.sizing import Image
from mainstay.infra.planning.spec import Spec
from mainstay.infra.planning.state import Endpoint
from mainstay.infra.planning.steps import Step
from mainstay.infra.planning.transform import Work
from mainstay.installation import docs_page

_OVERRIDES = ("image", "role", "env", "unset", "tag", "subnets", "security_groups")


def digest(*names: object) -> str:
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:DIGEST_CHARACTERS]


def digest_of_options(arguments: argparse.Namespace) -> str:
    """Return the digest of the options that decide the answers. The image, role, type and tokens may change."""
    secret_names = secrets.newly_secret(arguments.env, deployed={})
    plain = sorted((name, value) for name, value in dict(arguments.env).items() if name not in secret_names)
    model = (arguments.model or "").rstrip("/")
    return digest(arguments.from_endpoint, model, plain, sorted(arguments.unset))


def wanted(aws: Aws | None, work: Work, arguments: argparse.Namespace) -> tuple[Spec, list[Step]]:
    """Return what the job is to run, and the steps that store its secret and upload its model."""
    if arguments.model and (variable := variables.first_set(dict(arguments.env), *variables.MODEL)):
        raise CommandError(f"--model and --env {variable} both name the model: pass one of them")
    source = _source(aws, arguments) if aws and arguments.from_endpoint else None
    deployed = _of_endpoint(source) if source else Spec()
    stored = secret_variables.read(aws, deployed, arguments)
    base = secret_variables.merged(deployed, stored)
    instance_type = arguments.instance_type and [arguments.instance_type]
    options = Overrides(instance_type=instance_type, **{name: getattr(arguments, name) for name in _OVERRIDES})
    folder = models.local_path(arguments.model)
    spec = overrides.apply(base, options, work.id.name, model=None if folder else arguments.model)
    spec.environment.pop(secrets.VARIABLE, None)  # the checks get the variables as the server's settings do
    _require_options(spec, arguments)
    if source and not source.runs_mainstay:
        migrate.keep_behaviour(aws, source, spec, arguments)
    if not folder:
        transform.drop_data_source(spec)
    checks.settings(aws, work.id, base, spec, arguments)

    preflight_aws = None if arguments.skip_checks else aws
    image = preflight.image(preflight_aws, spec.container["Image"]) if preflight_aws else Image(spec.container["Image"])
    spec.container["Image"] = image.uri
    sizing.choose_ami(spec, image, arguments.ami_version, keep=False)
    role = spec.model["ExecutionRoleArn"]
    role_arn = preflight.role(preflight_aws, work.id, role) if preflight_aws else preflight.role_arn(work.id, role)
    spec.model["ExecutionRoleArn"] = role_arn
    if preflight_aws:
        needs = {role_grants.objects_arn(work.id, work.answers_uri): "s3:PutObject"}
        role_grants.warn_of_missing(preflight_aws, role_arn, needs, docs_page("batch.md"))

    files, _ = checks.model(aws, work.id, base, spec, arguments)
    steps = secret_variables.extract(aws, work.id, deployed, spec, stored, arguments, is_copy=True)
    if folder:
        model_folder = f"{work.records_digest}/model/"
        uri, upload_steps = uploads.plan(aws, work.id, work.bucket, files, archive=True, folder=model_folder)
        steps += upload_steps
        overrides.set_model(spec, uri)
    return spec, steps


def _source(aws: Aws, arguments: argparse.Namespace) -> Endpoint:
    """Return the endpoint that `--from-endpoint` names, or refuse it."""
    source = observe.read(aws, arguments.from_endpoint).endpoint
    if not source:
        raise CommandError(f"there is no endpoint {arguments.from_endpoint} in {aws.region}")
    if not source.runs_mainstay:
        migrate.server_of(source, arguments)
        if not arguments.image:
            raise CommandError(f"{source.name} does not run Mainstay, so pass --image")
    return source


def _of_endpoint(source: Endpoint) -> Spec:
    """Return those of an endpoint's settings that a job has too."""
    spec = Spec(model=source.spec.model, tags=source.spec.tags)
    if source.spec.instance_types:
        spec.variant["InstanceType"] = source.spec.instance_types[0]
    spec.config |= {key: value for key, value in source.spec.config.items() if key == "KmsKeyId"}
    spec.environment.pop(variables.ADAPTER_ROUTES, None)  # nobody registers an adapter during a job
    return spec


def _require_options(spec: Spec, arguments: argparse.Namespace) -> None:
    has = {
        "--image": "Image" in spec.container,
        "--model": arguments.model or any(spec.model_source),
        "--role": "ExecutionRoleArn" in spec.model,
        "--instance-type": "InstanceType" in spec.variant,
    }
    if missing := [option for option, is_set in has.items() if not is_set]:
        instead = "" if arguments.from_endpoint else ", or else --from-endpoint. A running server takes --url"
        raise CommandError(f"a job needs {', '.join(missing)}{instead}")
    offered = botocore.session.get_session().get_service_model("sagemaker").shape_for("TransformInstanceType").enum
    if (instance_type := spec.variant["InstanceType"]) not in offered:
        families = ", ".join(dict.fromkeys(name.split(".")[1] for name in offered if name.startswith("ml.g")))
        raise CommandError(
            f"SageMaker runs no transform job on {instance_type}: pass another --instance-type. With GPUs, it has"
            f" {families}"
        )
