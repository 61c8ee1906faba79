"""Offers, prices and what is opened."""

import json
import shutil

import pytest

pytestmark = pytest.mark.slow


def offers(project, resources):
    project.write("clusters/a.yaml", f"resources: {resources}")
    (change,) = project.plan(code=None)["changes"]
    shown = [(each["infra"].split("/")[0], each["instance_type"], each["accelerators"]) for each in change["offers"]]
    return list(dict.fromkeys(shown)) or change["blocked"]["message"]


def test_needs_resolve_to_the_cheapest_shapes_of_both_clouds_by_the_shipped_prices(project, site_of):
    aws, gcp = site_of("aws", boots=False), site_of("gcp", boots=False)
    del gcp.settings["catalog"]
    aws.configure(project, others=[gcp], catalog=None)
    assert offers(project, "{accelerators: L4}") == [("gcp", "g2-standard-4", "L4:1"), ("aws", "g6.xlarge", "L4:1")]
    assert offers(project, "{accelerators: T4, infra: gcp}")[0][2] == "T4:1"
    assert offers(project, "{ordered: [{gpus: A10G}, {gpus: L4, infra: gcp}]}")[0] == ("aws", "g5.xlarge", "A10G:1")
    assert offers(project, "{any_of: [{gpus: A10G}, {gpus: L4, infra: gcp}]}")[0][0] == "gcp"
    assert offers(project, "{gpus: '80GB+:8', infra: aws}")[0][2] in ("A100-80GB:8", "H100:8")
    assert offers(project, "{cpus: 4+, memory: 8x, infra: gcp}")[0][1].endswith("highmem-4")
    assert "H100 comes as" in offers(project, "{gpus: 'H100:3', infra: aws}")
    assert "Did you mean `m6i.large`" in offers(project, "{instance_type: m6i.larg, infra: aws}")
    assert "aws/us-east-1" in project.run("offers", "H100:8").out.split("\n")[1]


def test_owned_infra_ranks_first_whatever_it_costs(project, site_of):
    aws = site_of("aws", boots=False)
    project.configure(f"infra: {json.dumps({'aws': aws.settings, 'local': {'hourly': 9}})}")
    assert [each[0] for each in offers(project, "{any_of: [{infra: aws}, {infra: local}]}")] == ["local", "aws"]


def test_a_new_price_or_image_moves_nothing_and_an_unknown_price_passes_no_cap(project, api):
    project.write("clusters/dev.yaml", "num_nodes: 1")
    project.apply()
    api.price(5)
    if api.name == "aws":
        api.rig.images.release += 1
    else:
        api.rig.publish_images()
    project.write("clusters/dev.yaml", "num_nodes: 2")
    assert project.actions() == {"cluster/dev": "update"}
    project.apply()
    images = [str(call).partition("mage")[2][:120] for call in api.calls("launch")]
    assert images[0] == images[1]
    api.configure(project, "policy: {max_hourly_cost: 100}")
    project.write("clusters/big.yaml", "resources: {cpus: 16}")
    assert "price is unknown" in project.blocks()["policy"]


def test_nothing_is_open_but_declared_ports_and_the_ssh_range(project, site_of):
    aws = site_of("aws", boots=False)
    ec2 = aws.rig.client("ec2")

    def group():
        return next(each for each in ec2.describe_security_groups()["SecurityGroups"] if each["GroupName"] != "default")

    def opened():
        return sorted(
            (rule["FromPort"], each["CidrIp"]) for rule in group()["IpPermissions"] for each in rule["IpRanges"]
        )

    aws.configure(project, ssh={"proxy_command": "false", "allow": ["192.0.2.0/24"]})
    project.write("clusters/dev.yaml", "resources: {ports: 8080}")
    project.apply()
    assert opened() == [(22, "192.0.2.0/24"), (8080, "0.0.0.0/0")]
    ec2.authorize_security_group_ingress(
        GroupId=group()["GroupId"], IpProtocol="udp", FromPort=9, ToPort=9, CidrIp="0.0.0.0/0"
    )
    assert "firewall" in project.run("drift", code=2).out
    aws.configure(project, ssh={"proxy_command": "false"}, private=True)
    project.write("clusters/dev.yaml", "num_nodes: 2")
    project.apply()
    assert opened() == [(22, "10.0.0.0/8"), (22, "172.16.0.0/12"), (22, "192.168.0.0/16")]
    assert [call["NetworkInterface.1.AssociatePublicIpAddress"] for call in aws.calls("launch")] == ["true", "false"]


def test_a_no_change_plan_of_50_instances_and_50_volumes_makes_at_most_10_requests(project, site_of):
    aws = site_of("aws", boots=False, minio=False)
    volumes = "{% for n in range(50) %}\n---\nkind: Volume\nname: v{{ n }}\nsize: 1\n{% endfor %}"
    project.write("volumes/many.yaml.j2", volumes)
    project.write(
        "clusters/many.yaml.j2",
        "{% for n in range(5) %}\n---\nkind: Cluster\nname: c{{ n }}\nnum_nodes: 10\n{% endfor %}",
    )
    project.apply()
    aws.rig.calls.clear()
    assert (project.actions(), len(aws.vms())) == ({}, 50)
    assert len(aws.rig.calls) <= 10, aws.rig.calls


@pytest.mark.parametrize(
    ("settings", "command", "said"),
    [
        ({"results_bucket": "absent"}, "plan", "`results_bucket` absent"),
        ({"results_bucket": "s3://a"}, "validate", "without s3://"),
        ({"catalog": "absent.csv"}, "doctor", "absent.csv cannot be read"),
        ({"vpc": "absent"}, "plan", "fits `vpc`"),
        ({"regions": ["us-west-2"]}, "plan", "`infra.aws.zones` has none of its regions' zones: us-west-2a"),
    ],
)
def test_a_wrong_setting_is_named(project, site_of, settings, command, said):
    site_of("aws", boots=False).configure(project, **settings)
    project.write("volumes/a.yaml", "size: 1")
    done = project.run(command, code=1)
    assert said in done.out + done.err


def test_what_found_no_room_costs_nothing_and_what_is_recovered_is_metered(project, site_of):
    gcp = site_of("gcp", boots=False)
    project.write("clusters/a.yaml", "resources: {infra: gcp/us-east1}")
    assert "us-east1 is not in `infra.gcp.regions`" in project.blocks()["no_offer"]
    project.write("clusters/a.yaml", "num_nodes: 1")
    gcp.rig.out_of_stock = "*"
    project.apply(code=1)
    assert "Cost: $0 -> $0.2 an hour" in project.run("plan").out
    gcp.rig.out_of_stock = set()
    project.apply()
    shutil.rmtree(project.folder / ".skyops")
    project.run("state", "recover")
    project.run("destroy", "-y")
    assert "cluster/a" in project.run("cost").out


@pytest.mark.parametrize(("cloud", "machine"), [("aws", "m4.large"), ("gcp", "n4-standard-2")])
def test_a_machine_that_cannot_mount_a_volume_blocks_the_plan(project, site_of, cloud, machine):
    site_of(cloud, boots=False)
    assert offers(project, f"{{instance_type: {machine}}}") == [(cloud, machine, None)]
    project.write("volumes/data.yaml", "size: 1")
    project.write("clusters/a.yaml", f"resources: {{instance_type: {machine}}}\nvolumes: {{~/d: data}}")
    assert f"{machine} cannot mount a volume" in project.plan(code=1)["blocked"][0]["message"]
