"""Disks."""

import pytest
from msgspec.structs import replace

from skyops.specs.model.errors import Fatal, Transient
from tests.clouds.gcp.calls import (
    HERE,
    NOTES,
    OTHER,
    PLACE,
    REGION,
    ZONE,
    launched,
    left,
    listed,
    new_drive,
)

pytestmark = pytest.mark.slow


def test_the_life_of_a_drive(gce, cloud):
    notes = NOTES | {"long": ("".join(map(chr, range(32, 127))) * 3)[:250], "empty": ""}
    drive = new_drive(cloud, size=1, notes=notes)
    assert (drive.id, drive.state, drive.size, drive.notes, drive.used) == (f"{ZONE}/data", "ready", 10, notes, False)
    assert left(gce, "disk")["data"]["type"].endswith("/pd-balanced")
    for _ in range(2):
        cloud.edit_drive(drive, {"long": "short", "empty": None}, {"team": None, "tier": "a"}, 30)
    drive = replace(drive, size=30, notes=NOTES | {"long": "short"}, labels={"tier": "a"})
    assert cloud.drives("id", "u1", PLACE) == [drive]
    with pytest.raises(Fatal, match="cannot shrink"):
        cloud.edit_drive(drive, {}, {}, 20)
    first, second = launched(cloud, count=2)
    for _ in range(2):
        cloud.attach(first, drive.id)
    assert (listed(cloud)[0].drives, cloud.drive(PLACE, "data").users) == ((drive.id,), (first.id,))
    with pytest.raises(Transient, match="already being used"):
        cloud.attach(second, drive.id)
    with pytest.raises(Fatal, match="not found"):
        cloud.attach(second, f"{ZONE}/absent")
    cloud.delete([first])
    gce.settle()
    assert cloud.drive(PLACE, "data") == replace(drive, used=True)
    cloud.delete_drive(drive)
    assert cloud.drive(PLACE, "data") is None


def test_a_drive_is_found_within_its_region(gce, cloud):
    gce.client("DisksClient").insert_unary(**HERE, disk_resource={"name": "data"})
    assert cloud.drive(OTHER, "data").place == PLACE
    assert cloud.drive("gcp/europe-west4/europe-west4-a", "data") is cloud.drive(PLACE, 'no "name"') is None
    near = new_drive(cloud, place=OTHER)
    assert cloud.drive(OTHER, "data") == cloud.drive(PLACE, near.id) == near
    with pytest.raises(Fatal, match=f"{ZONE}/data or us-central1-b/data"):
        cloud.drive(f"gcp/{REGION}/us-central1-c", "data")
