"""`mainstay deploy --export`: writes a CloudFormation template, and creates nothing but an upload or its bucket."""

import argparse
import json
from pathlib import Path

from mainstay.infra import console
from mainstay.infra.aws import execute
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import cloudformation, names
from mainstay.infra.planning.deployment_config import RolloutPolicy
from mainstay.infra.planning.spec import Spec
from mainstay.infra.planning.state import AccountState
from mainstay.infra.planning.steps import Step, Upload


def path(text: str) -> Path:
    """Read the template's path. It is checked now, so that no upload is lost to it."""
    if text != "-" and (Path(text).is_dir() or not Path(text).parent.is_dir()):
        raise argparse.ArgumentTypeError(f"must be a file in a folder that exists, or -. Given: {text!r}")
    return Path(text)


def run(
    aws: Aws | None,
    state: AccountState,
    spec: Spec,
    policy: RolloutPolicy,
    storage_steps: list[Step],
    arguments: argparse.Namespace,
) -> int:
    name = state.endpoint_id.name
    template = cloudformation.template(state.endpoint_id, spec, policy)
    # A stack makes its own secret, but it cannot upload.
    uploads = [step for step in storage_steps if isinstance(step, Upload) or getattr(step, "service", "") == "s3"]
    if uploads and aws and not arguments.dry_run:
        execute.run(aws, uploads)
    elif any(isinstance(step, Upload) for step in uploads):
        console.say(f"The model has not been uploaded, and the stack needs it in {spec.data_uri}.")
    elif uploads:
        console.say(f"The bucket {state.endpoint_id.bucket} has not been created, and the stack needs it.")
    if state.endpoint and names.STACK not in state.endpoint.tags:
        console.say(f"{name} exists outside any stack, so this one cannot be created until that is deleted.")
        if state.endpoint_id.upload_bucket(spec.data_uri):
            console.say("`mainstay delete` also removes the upload that this template names: export again after it.")
    for note in cloudformation.notes(spec, policy):
        console.say(note)
    for parameter, about in template.get("Parameters", {}).items():
        console.say(f"{about['Description']} is not in the template: pass it as the parameter {parameter}.")

    text = json.dumps(template, indent=2, default=lambda moment: moment.isoformat()) + "\n"
    if arguments.export == Path("-"):
        print(text, end="")
        return 0
    try:
        arguments.export.write_text(text, encoding="utf-8")
    except OSError as error:
        raise CommandError(f"the template could not be written: {error}") from None
    if arguments.json:
        console.show_json({"template": str(arguments.export), "parameters": list(template.get("Parameters", {}))})
    else:
        console.show(
            f"Wrote {arguments.export}. To create or update the endpoint, give it to `aws cloudformation deploy`."
        )
    return 0
