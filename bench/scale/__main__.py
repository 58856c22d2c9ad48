"""`python -m bench.scale`."""

import json

import click

from bench.scale import measure, table


@click.command()
@click.option("--quick", is_flag=True, help="Smaller clusters and fewer samples.")
@click.option("--json", "as_json", is_flag=True, help="Print every figure as JSON, in place of the tables.")
def main(quick: bool, as_json: bool) -> None:
    """Measure the agent under 1,000 policies, in clusters of up to 100,000 pods."""
    result = measure(quick)
    click.echo(json.dumps(result, indent=2) if as_json else table(result))


if __name__ == "__main__":
    main()
