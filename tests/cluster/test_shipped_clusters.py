"""The cluster files, as Ray's AWS code and KubeRay's schema see them."""

import gzip
import re
import shlex
import tomllib
from pathlib import Path

import jsonschema
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[2]
AWS, DOCKERFILE = (ROOT / "cluster.yaml").read_text(), (ROOT / "deploy/Dockerfile").read_text()
RAYJOB = yaml.safe_load((ROOT / "deploy/rayjob.yaml").read_text())


def prepared(text):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load(text))
    validate_config(config)
    return config


def test_the_aws_file_passes_rays_schema_and_takes_none_of_its_unsafe_defaults():
    config = prepared(AWS)
    assert "0.0.0.0" not in str(config)
    assert "nightly" not in str(config)
    assert config["max_workers"] == sum(kind["max_workers"] for kind in config["available_node_types"].values())


@pytest.fixture
def ec2(monkeypatch):
    import boto3
    from moto import mock_aws
    from ray.autoscaler._private.aws import utils

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with mock_aws():
        yield boto3.client("ec2", "us-west-2")
    utils.resource_cache.cache_clear()
    utils.client_cache.cache_clear()


def sources_of_each_node_type(ec2, config):
    """From where its security groups let anything in, once Ray has set them up."""
    from ray.autoscaler._private.aws import config as aws

    found = []
    for kind in aws._configure_security_group(aws._configure_subnet(config))["available_node_types"].values():
        groups = ec2.describe_security_groups(GroupIds=kind["node_config"]["SecurityGroupIds"])["SecurityGroups"]
        rules = [rule for group in groups for rule in group["IpPermissions"]]
        addresses = {(rule["FromPort"], source["CidrIp"]) for rule in rules for source in rule["IpRanges"]}
        found.append(addresses | {source["GroupId"] for rule in rules for source in rule["UserIdGroupPairs"]})
    return found


def test_ssh_is_open_to_the_user_alone(ec2):
    group = ec2.create_security_group(GroupName="raytrain", Description="raytrain")["GroupId"]
    for line in re.findall(r"authorize-security-group-ingress (.*)", AWS):
        words = shlex.split(line.replace("$group", group).replace("YOUR_ADDRESS", "192.0.2.1"))
        given = dict(zip(words[::2], words[1::2], strict=True))
        rule = {"IpProtocol": given["--protocol"].replace("all", "-1")}
        if "--cidr" in given:
            rule |= dict.fromkeys(["FromPort", "ToPort"], int(given["--port"])) | {
                "IpRanges": [{"CidrIp": given["--cidr"]}]
            }
        else:
            rule["UserIdGroupPairs"] = [{"GroupId": given["--source-group"]}]
        ec2.authorize_security_group_ingress(GroupId=group, IpPermissions=[rule])
    config = prepared(AWS.replace("sg-00000000000000000", group))
    assert sources_of_each_node_type(ec2, config) == [{group, (22, "192.0.2.1/32")}] * 3

    left_to_ray = prepared(re.sub(r" *SecurityGroupIds:.*\n", "", AWS))
    assert all((22, "0.0.0.0/0") in sources for sources in sources_of_each_node_type(ec2, left_to_ray))


@pytest.mark.parametrize("text", [AWS, DOCKERFILE], ids=["aws", "docker"])
def test_the_nodes_get_versions_that_raytrain_supports(text):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    supported = {needed.name: needed.specifier for needed in map(Requirement, project["dependencies"])}
    pins = dict(re.findall(r"\b([a-z]+)==([\d.]+)", text))
    assert all(pins[name] in supported[name] for name in ("ray", "torch", "timm", "mlflow", "pyarrow"))
    assert pins["ray"] == RAYJOB["spec"]["rayClusterSpec"]["rayVersion"]
    assert re.search(r"(?:--python |FROM python:)(3\.\d+)", text)[1] in SpecifierSet(project["requires-python"])


def strict(schema):
    """Kubernetes drops a key that the schema does not know, without a word."""
    if not isinstance(schema, dict):
        return schema
    closed = {"additionalProperties": False} if "properties" in schema and schema.get("type") == "object" else {}
    return closed | {key: strict(value) for key, value in schema.items()}


def test_the_rayjob_passes_kuberays_schema(real_data):
    with gzip.open(real_data / "oracles/kuberay/ray.io_rayjobs.yaml.gz") as file:
        versions = yaml.load(file, yaml.CSafeLoader)["spec"]["versions"]
    (schema,) = (version["schema"]["openAPIV3Schema"] for version in versions if version["name"] == "v1")
    validator = jsonschema.Draft4Validator(strict(schema))
    assert [error.message for error in validator.iter_errors(RAYJOB)] == []
    assert not validator.is_valid(RAYJOB | {"spec": RAYJOB["spec"] | {"backofLimit": 3}})


def test_the_rayjob_leaves_the_token_to_kuberay():
    """Its operator sends one only with authOptions, and its init containers do not copy envFrom."""
    assert RAYJOB["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}
    assert "RAY_AUTH" not in str(RAYJOB)
