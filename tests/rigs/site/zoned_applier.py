"""A third party's applier: three priced zones of real local nodes, which fail as the file `faults.json` says.

A fault is {"verb", "address", "zone", "do", "times"}; keys left out match anything. Calls are logged to `calls`.
"""

import json
import os
import signal
import threading
import time
from pathlib import Path

from msgspec.structs import replace

from skyops.appliers.local.applier import LocalApplier
from skyops.specs.model.errors import Fatal, NoCapacity, QuotaExceeded, Transient

PRICES = {"zoned/east/a": 1, "zoned/east/b": 2, "zoned/west/a": 3}
ERRORS = {"no_capacity": NoCapacity, "quota": QuotaExceeded, "transient": Transient, "fatal": Fatal, "bug": KeyError}


class ZonedApplier:
    capabilities = replace(
        LocalApplier.capabilities,
        settings={
            "properties": {"folder": {"type": "string"}, "catalog": {"type": "string", "format": "path"}},
            "required": ["folder"],
        },
        only_when_named=False,
        confirm_timeout=1,
    )

    def __init__(self, settings):
        self.folder, self.lock = Path(settings["folder"]), threading.Lock()
        self.catalog = settings.get("catalog")
        self.zones = {zone: LocalApplier({}) for zone in PRICES}
        for zone, local in self.zones.items():
            local._store.root = self.folder / zone.replace("/", "-")

    def identity(self):
        return {"zoned": str(self.folder)}

    def offers(self, need):
        (offer,) = self.zones["zoned/east/a"].offers(need)
        do = self.fault("offers")
        factor = 2 if do == "dearer" else getattr(need, "size", 1) if do == "by_size" else 1
        prices = dict.fromkeys(PRICES) if do == "unpriced" else {zone: each * factor for zone, each in PRICES.items()}
        return [replace(offer, infra=zone, hourly=price) for zone, price in prices.items()]

    def observe(self, owner):
        self.fault("observe")
        return [replace(found, infra=zone) for zone, local in self.zones.items() for found in local.observe(owner)]

    def lookup(self, volume, at, name=None):
        return self.zones[at.infra].lookup(volume, at, name)

    def ensure(self, want, at, launch):
        found = self.call("ensure", want.mark, at.infra, lambda local: local.ensure(want, at, launch))
        return found and replace(found, infra=at.infra)

    def mark(self, found, mark):
        self.call("mark", found.mark, found.infra, lambda local: local.mark(found, mark))

    def delete(self, found):
        self.call("delete", found.mark, found.infra, lambda local: local.delete(found))

    def log(self, run, rank, stream, offset):
        self.fault("log", run.mark.address)
        return self.zones[run.infra].log(run, rank, stream, offset)

    def shell(self, found, rank):
        self.fault("shell", found.mark.address)
        return self.zones[found.infra].shell(found, rank)

    def call(self, verb, mark, zone, act):
        self.note(f"{verb} {mark.address} {zone}")
        try:
            do = self.fault(verb, mark.address, zone)
            result = None if do == "ignore" else act(self.zones[zone])
            if do == "die_after":
                os.kill(os.getpid(), signal.SIGKILL)
            if do == "no_capacity_after":
                raise NoCapacity("only part of it came up")
            return result
        finally:
            self.note(f"end {mark.address} {zone}")

    def note(self, line):
        with (self.folder / "calls").open("a") as file:
            file.write(line + "\n")

    def fault(self, verb, address=None, zone=None):
        file, call = self.folder / "faults.json", {"verb": verb, "address": address, "zone": zone}
        with self.lock:
            faults = json.loads(file.read_text()) if file.exists() else []
            live = (each for each in faults if each.get("times", 1))
            fault = next(
                (each for each in live if all(each.get(key, value) == value for key, value in call.items())), {}
            )
            if "times" in fault:
                fault["times"] -= 1
                (draft := file.with_suffix(f".{os.getpid()}")).write_text(json.dumps(faults))
                draft.replace(file)
        do = fault.get("do")
        if do in ERRORS:
            raise ERRORS[do](f"{do} in {zone}")
        if do == "die_before":
            os.kill(os.getpid(), signal.SIGKILL)
        while do in ("hang", "hang_then_transient") and not (self.folder / "release").exists():
            time.sleep(0.02)
        if do == "hang_then_transient":
            raise Transient("it timed out")
        return do
