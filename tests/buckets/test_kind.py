"""The Bucket kind through the command line, on MinIO."""

import shutil

import pytest

from skyops.appliers.kubernetes.applier import KubernetesApplier
from skyops.specs.model.errors import NoCapacity
from skyops.specs.model.infra import Need
from skyops.specs.model.spec import Task
from tests.rigs.s3_proxy import action, refusal

pytestmark = pytest.mark.usefixtures("store")
TAGGING = ("s3:GetBucketTagging", "s3:PutBucketTagging")


def exists(minio, name):
    return name in [each["Name"] for each in minio.client.list_buckets()["Buckets"]]


def labels(minio, name):
    tags = minio.client.get_bucket_tagging(Bucket=name)["TagSet"]
    return {each["Key"]: each["Value"] for each in tags if not each["Key"].startswith("skyops-")}


def test_a_bucket_is_made_healed_guarded_and_deleted_with_every_version(project, minio, name):
    project.configure("defaults: {bucket: {labels: {team: a}}}\npolicy: {max_hourly_cost: 1}")
    project.write("buckets/data.yaml", f"bucket: {name}")
    plan = project.plan()
    assert (plan["cost"]["unpriced"], plan["warnings"]) == (["bucket/data"], [])
    assert [(each["infra"], each["hourly"]) for each in plan["changes"][0]["offers"]] == [("s3/lab", None)]
    assert "-> unknown an hour" in project.run("plan").out
    project.apply()
    assert "$0" not in project.run("cost").out
    assert "s3/lab" in project.run("doctor").out
    project.run("offers")
    assert [each["id"] for each in project.run("status", "--kind", "bucket", "--json").json["resources"]] == [
        f"lab://{name}"
    ]

    tags = minio.client.get_bucket_tagging(Bucket=name)["TagSet"]
    minio.client.put_bucket_tagging(Bucket=name, Tagging={"TagSet": [*tags, {"Key": "x", "Value": "y"}]})
    project.run("drift", code=2)
    project.run("drift", "--heal")
    assert labels(minio, name) == {"team": "a"}

    project.write("buckets/data.yaml", f"bucket: {name}\nstore: lab")
    assert project.actions() == {"bucket/data": "update"}
    project.write("buckets/data.yaml", f"bucket: {name}-2")
    assert "protected" in project.blocks()
    minio.client.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    for _ in range(520):  # more than a page of versions
        minio.client.put_object(Bucket=name, Key="a", Body=b"1")
        minio.client.delete_object(Bucket=name, Key="a")
    project.remove("buckets/data.yaml")
    assert "protected" in project.blocks()
    project.run("destroy", "--yes")
    assert exists(minio, name)
    project.configure("removed: [{address: bucket/data, destroy: true}]")
    project.apply()
    assert not exists(minio, name)


def test_a_move_keeps_the_providers_name_also_when_state_is_lost(project, minio, name):
    project.write(f"buckets/{name}.yaml", "store: lab")
    project.apply()
    project.remove(f"buckets/{name}.yaml")
    project.write(f"buckets/{name}-new.yaml", "store: lab")
    assert "moved" in project.blocks()["protected"]
    project.configure(f"moved: [{{from: bucket/{name}, to: bucket/{name}-new}}]")
    assert project.actions() == {f"bucket/{name}-new": "move"}
    project.apply()
    project.configure()
    shutil.rmtree(project.folder / ".skyops")
    project.run("state", "recover")
    assert project.actions() == {}
    assert project.status(f"bucket/{name}-new")["id"] == f"lab://{name}"
    assert not exists(minio, f"{name}-new")


def test_a_bucket_that_exists_is_taken_only_on_a_word(project, minio):
    name = minio.bucket()
    minio.client.put_bucket_tagging(Bucket=name, Tagging={"TagSet": [{"Key": "theirs", "Value": "1"}]})
    project.write("buckets/data.yaml", f"bucket: {name}")
    message = project.blocks()["exists"]
    assert "use_existing" in message
    assert f"skyops import bucket/data {name}" in message

    project.write("buckets/data.yaml", f"bucket: {name}\nuse_existing: true")
    project.apply()
    project.run("destroy", "--yes", "--delete-data")
    assert minio.client.get_bucket_tagging(Bucket=name)["TagSet"] == [{"Key": "theirs", "Value": "1"}]

    project.write("buckets/data.yaml", f"bucket: {name}")
    assert "Set `bucket: " in project.run("import", "bucket/data", minio.bucket(), code=1).err
    project.run("import", "bucket/data", name)
    project.apply()
    project.run("destroy", "--yes", "--delete-data")
    assert not exists(minio, name)


@pytest.mark.parametrize("used", [False, True])
def test_a_crash_between_creating_and_marking(project, store, minio, name, used):
    def crash(method, target, _):
        if action(method, target) == "s3:PutBucketTagging":
            child.kill()
            return refusal(500, "InternalError")
        return None

    project.write("buckets/data.yaml", f"bucket: {name}")
    store.fault = crash
    child = project.spawn("apply", "--yes")
    assert child.wait() == -9
    store.fault = None
    if used:
        minio.client.put_object(Bucket=name, Key="theirs", Body=b"1")
        done = project.apply(code=1)
        assert "skyops did not create it" in done.out + done.err
    else:
        project.apply()
    project.run("destroy", "--yes", "--delete-data")
    assert exists(minio, name) == used


def test_a_bucket_that_cannot_be_marked_is_not_left(project, store, minio, name):
    project.write("buckets/data.yaml", f"bucket: {name}")
    store.refuse(403, "AccessDenied", "s3:PutBucketTagging")
    project.apply(code=1)
    assert not exists(minio, name)


def test_a_store_without_tags_versions_or_batches_gets_a_marker(project, store, minio, name):
    store.refuse(501, "NotImplemented", *TAGGING, "s3:ListBucketVersions", "s3:DeleteObjectVersion")
    project.write("buckets/data.yaml", f"bucket: {name}\nlabels: {{team: a}}")
    project.apply()
    assert [each["Key"] for each in minio.client.list_objects_v2(Bucket=name)["Contents"]] == [".skyops/marks.json"]
    for key in "abc":
        minio.client.put_object(Bucket=name, Key=key, Body=b"1")
    lacking = store.fault
    store.fault = lambda *call: refusal(403, "AccessDenied") if call[:2] == ("DELETE", f"/{name}/a") else lacking(*call)
    project.run("destroy", "--yes", "--delete-data", code=1)
    assert [each["Key"] for each in minio.client.list_objects_v2(Bucket=name)["Contents"]] == [
        ".skyops/marks.json",
        "a",
    ]
    store.fault = lacking
    project.run("destroy", "--yes", "--delete-data")
    assert not exists(minio, name)


def test_deleting_several_goes_on_past_one_and_reports_it(project, store, minio, name):
    for each in "abc":
        project.write(f"buckets/{each}.yaml", f"bucket: {name}-{each}")
    project.apply()
    store.fault = lambda *call: call[:2] == ("DELETE", f"/{name}-a") and refusal(403, "AccessDenied")
    done = project.run("destroy", "--yes", "--delete-data", code=1)
    assert "AccessDenied" in done.out + done.err
    assert [exists(minio, f"{name}-{each}") for each in "abc"] == [True, False, False]


def test_a_store_that_cannot_be_read_blocks_the_plan(project, store, name, monkeypatch):
    project.write("buckets/data.yaml", f"bucket: {name}")
    monkeypatch.delenv("SKYOPS_SECRET_LAB_ACCESS_KEY_ID")
    assert "SKYOPS_SECRET_LAB_ACCESS_KEY_ID" in project.blocks()["unreadable"]
    assert store.requests == []


@pytest.mark.parametrize(
    ("file", "text", "said"),
    [
        ("buckets/My_Data.yaml", "store: lab", "Give one as `bucket`"),
        ("buckets/data.yaml", "size: 1Gi", "Unknown field `size`"),
        ("jobs/a.yaml", "file_mounts: {~/d: {store: lab}}", "needs `name`"),
        ("jobs/a.yaml", "file_mounts: {~/d: {name: abc, source: 'lab://x'}}", "Remove `name`"),
        ("jobs/a.yaml", "file_mounts: {~/d: {source: 'lab://x/y'}}", "whole bucket"),
        ("jobs/a.yaml", "file_mounts: {~/d: 'lab://'}", "must name a bucket"),
        ("jobs/a.yaml", "file_mounts: {~/d: {name: abc, source: nowhere}}", "does not exist"),
        ("jobs/a.yaml", "file_mounts: {~/d: {name: abc}, ~/d/f: jobs}", "inside the bucket"),
        ("jobs/a.yaml", "file_mounts: {~/d: {name: abc, store: s3}, ~/e: {name: abc, store: gcs}}", "Keep one"),
    ],
)
def test_mistakes_are_named(project, file, text, said):
    project.write(file, text)
    (message,) = project.errors()
    assert said in message


@pytest.mark.parametrize(
    ("file", "text", "said"),
    [
        ("buckets/data.yaml", "store: r2", "has no r2"),
        ("buckets/data.yaml", "infra: local", "local has no buckets"),
        ("buckets/data.yaml", "labels: {a: 'b,c'}", "no valid tag"),
        ("jobs/a.yaml", "file_mounts: {~/d: 'cos://us-south/abc'}", "ibm://abc needs its endpoint"),
        ("jobs/a.yaml", "file_mounts: {/d: 'lab://abc'}", "mount /d as ~/d"),
    ],
)
def test_what_cannot_be_had_blocks_the_plan(project, file, text, said):
    project.write(file, text)
    assert said in " ".join(project.blocks().values())


def test_kubernetes_refuses_a_mount():
    task = Task(remote_mounts={"/d": {"name": "data", "mode": "MOUNT"}})
    with pytest.raises(NoCapacity, match="mode: COPY"):
        KubernetesApplier({}).offers(Need(task, task.resources))


def test_a_mentioned_bucket_follows_a_move_and_goes_on_a_word(project, minio, name):
    job = f"secrets: {{HELD: null}}\nfile_mounts: {{~/d: {{name: {name}}}}}"
    project.write("jobs/a.yaml", job)
    project.run("apply", "--yes", code=None)
    project.configure(f"removed: [{{address: bucket/{name}, destroy: true}}]")
    assert "still declares it" in project.errors()[0]
    project.configure(f"moved: [{{from: bucket/{name}, to: bucket/data}}]")
    project.write("jobs/a.yaml", job.replace(name, "data"))
    assert project.actions() == {"bucket/data": "move"}
    project.run("apply", "--yes", code=None)
    project.remove("jobs/a.yaml")
    project.configure("removed: [{address: bucket/data, destroy: true}]")
    assert exists(minio, name)
    project.apply("--allow-empty", "--allow-mass-delete")
    assert not exists(minio, name)


def test_a_plan_warns_of_nodes_that_have_no_credentials_for_a_bucket(project, name):
    project.write("buckets/data.yaml", f"bucket: {name}")
    project.write("jobs/a.yaml", "file_mounts: {~/d: {name: data, mode: COPY}}\nrun: x")
    (warning,) = project.plan()["warnings"]
    assert (warning["address"], warning["code"]) == ("job/a", "no_credentials")
    assert "LAB_ACCESS_KEY_ID" in warning["message"]
    project.edit("jobs/a.yaml", "run:", "secrets: {LAB_ACCESS_KEY_ID: null, LAB_SECRET_ACCESS_KEY: null}\nrun:")
    assert project.plan()["warnings"] == []
