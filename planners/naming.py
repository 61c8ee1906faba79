"""The names that scripts see. They stay as they were when a run began, whatever `moved` does to its address."""

from msgspec.structs import replace

from skyops.specs.model.spec import Job, Spec, default_stage_name, tasks_of
from skyops.specs.model.state import Record


def first_name(record: Record) -> str:
    """The name that the resource had when it was created. For a member, that of its group or service."""
    return (record.first_address or record.address).split("/")[1]


def first_stage_names(record: Record) -> tuple[str, ...]:
    if record.run and record.run.first_stage_names:
        return record.run.first_stage_names
    return stage_names(record.spec)


def stage_names(spec: Spec) -> tuple[str, ...]:
    return tuple(task.name or "" for task in tasks_of(spec))


def keep_default_stage_names(spec: Spec, record: Record) -> Spec:
    """A stage with no `name` is named after its job. Without this, a move would look like an edit and rerun the job."""
    if not record.first_address:
        return spec
    # The record can have stage names from any address that the job has had.
    for address in (record.first_address, *record.formerly):
        candidate = with_default_stage_names(spec, address)
        if stage_names(candidate) == stage_names(record.spec):
            return candidate
    return spec


def with_default_stage_names(spec: Spec, address: str) -> Spec:
    """The spec with the names that its unnamed stages would have if the job were at `address`."""
    if not isinstance(spec, Job):
        return spec
    job_name = address.split("/")[1]
    renames = {
        task.name: default_stage_name(job_name, index)
        for index, task in enumerate(spec.tasks)
        if task.name and task.name == default_stage_name(spec.name, index)
    }
    tasks = tuple(replace(task, name=renames.get(task.name or "", task.name)) for task in spec.tasks)
    group = spec.group
    if group:
        group = replace(
            group,
            primary_tasks=tuple(sorted(renames.get(name, name) for name in group.primary_tasks)),
            termination_delay={renames.get(name, name): delay for name, delay in group.termination_delay.items()},
        )
    return replace(spec, tasks=tasks, group=group)
