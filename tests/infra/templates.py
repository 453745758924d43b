"""The packaged template as CloudFormation would see it for given parameters."""

import json
from ipaddress import IPv4Network
from pathlib import Path

from efalaunch.aws.stack_deploy import template_body

TEMPLATE = json.loads(template_body())
ACCOUNT = "123456789012"
#: A VPC's first block, a second, and whether the VPC guide's table lets it be added.
SECOND_BLOCKS = [
    ("10.0.0.0/16", "100.64.0.0/16", True),
    ("172.31.0.0/16", "100.64.0.0/16", True),
    ("10.0.0.0/16", "10.1.0.0/16", True),
    ("10.2.0.0/16", "10.0.0.0/16", True),
    ("10.1.0.0/16", "10.0.0.0/16", False),
    ("10.0.0.0/16", "192.168.0.0/16", False),
    ("172.20.0.0/16", "172.31.0.0/16", False),
    ("100.64.0.0/16", "10.5.0.0/16", False),
    ("10.0.0.0/16", "198.19.0.0/16", False),
]
_DROPPED = object()


def released(name):
    """A template as the first release synthesized it."""
    return json.loads((Path(__file__).parent / "released" / f"{name}.json").read_text())


def assert_replaces_nothing(deployed, wanted):
    """By CloudFormation's own lists of the properties that cannot change in place."""
    from cfnlint.schema import PROVIDER_SCHEMA_MANAGER

    for section in ("Parameters", "Conditions", "Outputs"):
        assert deployed.get(section, {}).items() <= wanted.get(section, {}).items()
    for name, old in deployed["Resources"].items():
        new = wanted["Resources"][name]
        assert (new["Type"], new.get("Condition")) == (old["Type"], old.get("Condition"))
        before, after = old.get("Properties", {}), new.get("Properties", {})
        if changed := {key for key in {*before, *after} if before.get(key) != after.get(key)}:
            schema = PROVIDER_SCHEMA_MANAGER.get_resource_schema("us-east-1", old["Type"]).schema
            fixed = [
                *schema["createOnlyProperties"],
                *schema.get("conditionalCreateOnlyProperties", ()),
            ]
            assert not changed & {path.split("/")[2] for path in fixed}, name


def zones(count, region="us-east-1"):
    return {f"Zone{n + 1}": region + "abcdef"[n] for n in range(count)}


class Resolved:
    """Resources and outputs under the conditions. A reference becomes the logical id it names."""

    def __init__(self, region="us-east-1", partition="aws", **parameters):
        self.values = {
            **{name: p["Default"] for name, p in TEMPLATE["Parameters"].items()},
            **parameters,
            "AWS::AccountId": ACCOUNT,
            "AWS::NoValue": _DROPPED,
            "AWS::Partition": partition,
            "AWS::Region": region,
            "AWS::StackName": "efalaunch",
        }
        self._present = self._in_effect("Resources")
        self.resources = {
            name: {**r, "Properties": self._value(r.get("Properties", {}))}
            for name, r in self._present.items()
        }
        self.outputs = {k: self._value(o["Value"]) for k, o in self._in_effect("Outputs").items()}

    def of_type(self, kind):
        """Properties by logical id."""
        return {k: r["Properties"] for k, r in self.resources.items() if r["Type"] == kind}

    def _in_effect(self, section):
        return {
            name: item
            for name, item in TEMPLATE[section].items()
            if "Condition" not in item or self._holds(item["Condition"])
        }

    def _holds(self, condition):
        return self._value(TEMPLATE["Conditions"][condition])

    def _reference(self, name):
        assert name in self.values or name in self._present, f"{name} is used but not created"
        return self.values.get(name, name)

    def _value(self, node):
        if isinstance(node, list):
            return [value for value in map(self._value, node) if value is not _DROPPED]
        if not isinstance(node, dict):
            return node
        if len(node) == 1:
            [(key, argument)] = node.items()
            if key == "Fn::If":
                return self._value(argument[1 if self._holds(argument[0]) else 2])
            if key in ("Ref", "Condition") or key.startswith("Fn::"):
                return self._call(key, self._value(argument))
        return {key: self._value(value) for key, value in node.items()}

    def _call(self, function, a):
        return {
            "Condition": lambda: self._holds(a),
            "Fn::And": lambda: all(a),
            "Fn::Cidr": lambda: [
                str(block) for block in IPv4Network(a[0]).subnets(new_prefix=32 - int(a[2]))
            ][: a[1]],
            "Fn::Equals": lambda: a[0] == a[1],
            "Fn::GetAtt": lambda: self._reference(a[0]),
            "Fn::Join": lambda: a[0].join(a[1]),
            "Fn::Not": lambda: not a[0],
            "Fn::Select": lambda: a[1][a[0]],
            "Ref": lambda: self._reference(a),
        }[function]()
