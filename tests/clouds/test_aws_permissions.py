"""The policies in examples/multicloud/iam. `AwsSite` also holds the calls of every test against the one to apply."""

import re

import pytest
from botocore import xform_name

from tests.rigs.clouds import allowed
from tests.rigs.project import ROOT


def test_the_policy_to_apply_has_no_action_that_is_never_called():
    source = "".join(file.read_text() for file in (ROOT / "appliers/aws").glob("*.py"))
    called = {*re.findall(r'"(\w+)"', source), "authorize_security_group_ingress", "revoke_security_group_ingress"}
    spare = {each for each in allowed("apply") if xform_name(each.split(":")[1]) not in called}
    by_the_store = {"s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:ListBucket"}
    assert spare == {"iam:PassRole", "iam:TagRole", "iam:TagInstanceProfile", *by_the_store}  # needed by other calls


@pytest.mark.slow
def test_commands_that_only_look_need_only_the_policy_to_plan(project, site_of):
    aws = site_of("aws", boots=False, minio=False)
    project.write("volumes/data.yaml", "size: 1")
    project.write("clusters/a.yaml", "volumes: {~/d: data}\nresources: {use_spot: true}")
    project.apply()
    assert {"ec2:RunInstances", "iam:CreateRole"} < aws.actions() - allowed("plan")
    aws.rig.calls.clear()
    project.write("jobs/b.yaml", "resources: {cpus: 4}\nrun: x")
    for command in ("plan", "drift", "status", "cost"):
        project.run(command)
    assert aws.actions() - allowed("plan") == {"tag:GetResources"} <= allowed("buckets-plan")


@pytest.mark.slow
def test_all_that_is_made_is_tagged_in_its_create_call(project, site_of):
    aws = site_of("aws", boots=False, minio=False)
    project.write("clusters/a.yaml", "num_nodes: 1")
    project.apply()
    sent = {action: set(map(str, params.values())) for _, action, _, params in aws.rig.calls}
    assert all("skyops:id" in sent[f"Create{each}"] for each in ("Role", "InstanceProfile", "SecurityGroup"))
    assert {"instance", "volume", "network-interface"} < sent["RunInstances"]
