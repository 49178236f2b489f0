"""The boto3 session, and the calls that every module makes through it."""

import os
from functools import cached_property
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError, NoRegionError

from mainstay.infra.aws import errors, unknown_fields
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.spec import Json

# `mainstay local` needs no account, but boto3 signs every call.
LOCAL_IDENTITY = {"region_name": "us-east-1", "aws_access_key_id": "local", "aws_secret_access_key": "local"}
NO_ACCOUNT = "000000000000"


class Aws:
    """A boto3 session with one client for each service. Its calls keep the fields that botocore does not know.

    With `local_url`, every call goes to that `mainstay local`.
    """

    def __init__(self, profile: str | None, region: str | None, local_url: str | None = None) -> None:
        self.local_url = local_url
        # The AWS CLI reads AWS_REGION, so people set it; boto3 does not.
        identity = {"profile_name": profile, "region_name": region or os.environ.get("AWS_REGION") or None}
        self.session = boto3.Session(**(LOCAL_IDENTITY if local_url else identity))
        self._clients: dict[str, Any] = {}

    @property
    def region(self) -> str:
        if not self.session.region_name:
            raise NoRegionError
        return str(self.session.region_name)

    @cached_property
    def account(self) -> str:
        return NO_ACCOUNT if self.local_url else str(self.call("sts", "get_caller_identity")["Account"])

    def endpoint_id(self, name: str, account: str | None = None) -> EndpointId:
        return EndpointId(
            self.session.get_partition_for_region(self.region), self.region, account or self.account, name
        )

    def client(self, service: str) -> Any:
        if service not in self._clients:
            # SageMaker throttles its control plane to a few calls a second.
            retries = {"mode": "standard", "total_max_attempts": 8 if service == "sagemaker" else 3}
            config = Config(retries={"total_max_attempts": 1} if self.local_url else retries)
            self._clients[service] = self.session.client(
                service, self.region, endpoint_url=self.local_url, config=config
            )
        return self._clients[service]

    def call(self, service: str, operation: str, **parameters: Any) -> Json:
        client = self.client(service)
        with unknown_fields.kept(client, operation, parameters) as (known, complete):
            return complete(getattr(client, operation)(**known))

    def find(self, service: str, operation: str, **parameters: Any) -> Json | None:
        """Make a call, and return None if there is no such resource."""
        try:
            return self.call(service, operation, **parameters)
        except ClientError as error:
            if errors.is_missing(error):
                return None
            raise

    def paginate(self, service: str, operation: str, key: str, **parameters: Any) -> list[Json]:
        """Return the items under `key` of all pages."""
        client = self.client(service)
        with unknown_fields.kept(client, operation, parameters) as (known, complete):
            pages = client.get_paginator(operation).paginate(**known)
            return [item for page in pages for item in complete(page).get(key, [])]

    def create_arguments(self, resource: str, description: Json) -> Json:
        """Return the arguments that make a SageMaker `resource`, such as a Model, again from its description.

        A field that this botocore does not know is taken to be one.
        """
        model = self.client("sagemaker").meta.service_model
        accepted = model.operation_model(f"Create{resource}").input_shape.members
        described = {*model.operation_model(f"Describe{resource}").output_shape.members, "ResponseMetadata"}
        return {
            key: value
            for key, value in description.items()
            if key not in described or (key in accepted and value not in ({}, [], False))
        }
