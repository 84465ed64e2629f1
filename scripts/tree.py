"""`headrace tree`: build a tree of items, and describe one."""

import json
import re
from pathlib import Path
from typing import Any

import click

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,18})(\.0+)?")


@click.group()
def tree() -> None:
    """Build and inspect trees of items, in Paddle's format."""


@tree.command()
@click.argument("items", type=_FILE)
@click.argument("out", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--id", "id_column", default="item_id", show_default=True, help="The column of item ids.")
@click.option("--text-ids", is_flag=True, help="Keep the ids as text, even if they look like numbers.")
@click.option("--category", default="category_id", show_default=True, help="The column of categories.")
@click.option("--embeddings", type=_FILE, help="Use k-means on this .npy file, with a row for each item.")
@click.option("--weight", help="A column of weights, from which the nodes get their probabilities.")
@click.option("--branch", type=click.IntRange(2), default=2, show_default=True, help="Children of a node.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="For k-means.")
@click.option("--encoding", default="utf-8", show_default=True, help="Of ITEMS.")
def build(
    items: Path,
    out: Path,
    id_column: str,
    text_ids: bool,
    category: str,
    embeddings: Path | None,
    weight: str | None,
    encoding: str,
    **options: Any,
) -> None:
    """Write a tree over the rows of ITEMS, a CSV file with a header, to OUT."""
    from headrace.engine import Carrier
    from headrace.nodes import ReadCsv, build_tree

    if out.exists() and any(out.samefile(path) for path in (items, embeddings) if path):
        raise click.UsageError(f"the tree would overwrite its input {out}")
    wanted = dict.fromkeys([id_column, *([] if embeddings else [category]), *([weight] if weight else [])])
    reader = ReadCsv(items, columns=wanted, types={weight: float} if weight else {}, encoding=encoding)
    with Carrier(reader, inline=True) as carrier:
        rows = list(carrier)
    if not rows:
        raise click.ClickException(f"{items} holds no items")
    if weight:
        options["weights"] = [row[weight] for row in rows]
    if embeddings:
        options["embeddings"] = _matrix(embeddings)
    else:
        options["categories"] = _values([str(row[category]).strip() for row in rows], blank=None)
    ids = [str(row[id_column]).strip() for row in rows]
    built = build_tree(ids if text_ids else _ids(ids), **options)
    try:
        built.save(out)
    except OSError as error:
        raise click.ClickException(f"cannot write {out}: {error.strerror}") from None
    _show(_facts(built))


@tree.command()
@click.argument("file", type=_FILE)
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def info(file: Path, as_json: bool) -> None:
    """Check the tree in FILE, and print its shape."""
    from headrace.nodes import TreeIndex

    facts = _facts(TreeIndex(file.name, file))
    if as_json:
        click.echo(json.dumps(facts))
    else:
        _show(facts)


def _is_whole(text: str) -> bool:
    return (match := _WHOLE.fullmatch(text)) is not None and abs(int(match[1])) < 2**63


def _values(texts: list[str], blank: str | None) -> list[Any]:
    """Numbers if that loses nothing, as it would of 007; else text."""
    numeric = all(_is_whole(text) for text in texts if text)
    return [(int(text.partition(".")[0]) if numeric else text) if text else blank for text in texts]


def _ids(texts: list[str]) -> list[Any]:
    *others, last = texts
    if others and last[:1].isalpha() and all(map(_is_whole, others)):
        raise click.ClickException(
            f"all ids are numbers but the last, {last!r}: remove that row if it is a total, or pass --text-ids"
        )
    return _values(texts, blank="")


def _matrix(path: Path) -> Any:
    import numpy as np

    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file).astype(float)
    except ValueError as error:
        raise click.ClickException(f"{path} is no .npy file of numbers: {error}") from None


def _facts(index: Any) -> dict[str, Any]:
    widths = [len(index.layer_codes(level)) for level in range(index.height())]
    shape = {"height": index.height(), "branch": index.branch(), "nodes": sum(widths), "leaves": widths[-1]}
    return {**shape, "emb_size": index.emb_size(), "levels": widths}


def _show(facts: dict[str, Any]) -> None:
    for name, value in facts.items():
        click.echo(f"{name:<10}{' '.join(map(str, value)) if isinstance(value, list) else value}")
