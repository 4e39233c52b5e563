"""A plan on disk: TensorRT's own bytes, untouched, with the card in a file beside them."""

from pathlib import Path

from pidnet_deploy.artifacts.card import Card, Plan, parse_card
from pidnet_deploy.core import locations
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.core.files import atomic_writer, read_bytes, read_text, shell_path


def card_path(plan: Path) -> Path:
    """Return where a plan's card lives."""
    return plan.with_name(f"{plan.name}.json")


def check_card_path(plan: Path) -> None:
    """Refuse a plan's name if its card would replace some other JSON file."""
    beside = card_path(plan)
    if beside.is_file() and not plan.exists() and b'"format_version"' not in read_bytes(beside):
        raise PidnetError(f"the plan's card would overwrite {beside}; choose another name")


def write_plan(path: Path, data: bytes, card: Card) -> None:
    """Write both files in full before either replaces an earlier one."""
    with atomic_writer(card_path(path)) as card_file:
        card_file.write(f"{card.to_json()}\n".encode())
        card_file.flush()
        with atomic_writer(path) as plan_file:
            plan_file.write(data)


def read_plan_card(path: Path, sha256: str) -> Card:
    """Return the card of the plan with this hash."""
    beside = card_path(path)
    if not beside.exists():
        raise PidnetError(
            f"{path} has no card: {beside.name} must be beside it. Copy both files,"
            " or build the plan again with pidnet-build-engine"
        )
    card = parse_card(read_text(beside), path)
    if card.plan is None:
        raise PidnetError(f"{beside} is not the card of a plan")
    if card.plan.sha256 != sha256:
        raise PidnetError(
            f"{path} does not match its card {beside.name}: the plan is cut off, damaged or from"
            f" another build. {how_to_rebuild(path, card)}"
        )
    return card


def details(card: Card) -> Plan:
    """Return the part of a plan's card that describes the build."""
    assert card.plan is not None
    return card.plan


def source_of(path: Path, card: Card) -> str:
    """Return a plan's ONNX file, quoted for a shell."""
    plan = details(card)
    places = [path.parent / plan.onnx, *locations.lookup(plan.sha256)]
    return shell_path(next(filter(Path.is_file, places), places[0]))


def how_to_rebuild(path: Path, card: Card) -> str:
    """Say what a plan was built for, and give the command that builds it here."""
    plan = details(card)
    options = {"fp16": " --fp16", "int8": " --int8"}.get(card.precision, "")
    if card.output != "logits":
        options += f" --output {card.output}"
    if plan.minimum != plan.maximum:
        for flag, shape in (("min", plan.minimum), ("opt", plan.usual), ("max", plan.maximum)):
            options += f" --{flag}-shape {'x'.join(map(str, shape))}"
    return (
        f"It was built by {plan.module} {plan.version} for {plan.target}. Rebuild it here:\n"
        f"  pidnet-build-engine {source_of(path, card)}{options} -o {shell_path(path)}"
    )
