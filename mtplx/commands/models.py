"""The `mtplx models` command."""

import click

from mtplx.commands import output, shared

COLUMNS = (
    *("name", "default", "download_gb", "memory_gib"),
    *("fits", "downloaded", "drafters", "description"),
)


@click.command()
@shared.json_flag
def models(as_json: bool) -> None:
    """List the packs."""
    from mtplx.machine import this_machine
    from mtplx.models.files.hub import find_local
    from mtplx.models.files.packs import all_packs, default_pack
    from mtplx.models.fit import pack_fits
    from mtplx.settings.precedence import with_defaults
    from mtplx.settings.schema import LoadSettings

    machine = this_machine().with_budget(with_defaults(LoadSettings, LoadSettings()).memory_budget)
    default = default_pack(machine)
    rows = [
        {
            "name": pack.name,
            **pack.file.model_dump(include={"aliases", "description", "download_gb", "memory_gib"}),
            "trunk": pack.trunk(machine),
            "drafters": list(pack.drafters),
            "default": pack == default,
            "fits": pack_fits(pack, machine),
            "downloaded": find_local(pack.trunk(machine)) is not None,
        }
        for pack in all_packs()
    ]
    if as_json:
        output.print_json({"models": rows})
    else:
        output.print_table(rows, COLUMNS)
