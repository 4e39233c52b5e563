"""The accuracy limits that a user sets, and merging them into a precision's default gate."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

from msgspec.structs import replace

from pidnet_deploy.artifacts.card import Precision
from pidnet_deploy.artifacts.classes import canonical
from pidnet_deploy.core.errors import PidnetError
from pidnet_deploy.evaluation.gate import GATES, Gate

# Points for every class, or for classes by name, where the key None stands for all the others.
ClassDrops = float | Mapping[str | None, float]

NO_LABELS = "mIoU needs labels: pass --data with a labelled set"
# A network has low confidence on drawn scenes, so rounding changes this many times more of their
# pixels. The limit on the logits stays as it is.
_DRAWN_SCENE_FACTOR = 4
_LOOSEST_CLASS_LOSS = 0.9


@dataclass(frozen=True)
class Budget:
    """The commands' options of the same names. None leaves a limit at its default."""

    max_miou_drop: float | None = None
    min_agreement: float | None = None
    max_class_drop: ClassDrops | None = None
    min_miou: float | None = None
    max_logit_error: float | None = None

    def __post_init__(self) -> None:
        if self.min_agreement is not None and not _within(self.min_agreement, 1):
            raise PidnetError(f"--min-agreement is a share, from 0 to 1, not {self.min_agreement}")
        if self.max_logit_error is not None and not _within(self.max_logit_error, math.inf):
            raise PidnetError(
                f"--max-logit-error is a share, such as 0.17, not {self.max_logit_error}"
            )
        for option, points in self._label_limits():
            if not _within(points, 100):
                raise PidnetError(f"{option} is in points, from 0 to 100, not {points}")
        if self.min_miou is not None and 0 < self.min_miou < 1:
            raise PidnetError(
                f"--min-miou is in percent; for {self.min_miou:g}, pass {100 * self.min_miou:g}"
            )

    @property
    def needs_labels(self) -> bool:
        """Say whether a limit was asked for that only labels can check."""
        return bool(self._label_limits())

    def require_labels(self, labelled: bool, why_not: str = NO_LABELS) -> None:
        """Refuse a limit that cannot be checked without labels."""
        if self.needs_labels and not labelled:
            raise PidnetError(f"{self._label_limits()[0][0]} cannot be checked: {why_not}")

    def require_classes(self, pixels: Mapping[str, int]) -> None:
        """Refuse a limit on a class that the labels lack. `pixels` counts each class's labels."""
        for name in self._named_drops([*pixels]):
            if not pixels[name]:
                raise PidnetError(
                    f"--max-class-drop cannot be checked for {name}: the labels have no pixel of it"
                )

    def gate(
        self,
        precision: Precision,
        classes: Sequence[str],
        *,
        drawn: bool = False,
        labels_decide: bool = False,
    ) -> Gate:
        """Return a precision's gate, with these limits in the place of its own.

        `drawn` says that the images are drawn scenes. With `labels_decide`, only the scores on the
        labels count, however much the masks differ.
        """
        gate = GATES[precision]
        if labels_decide:
            gate = replace(gate, min_agreement=0.0, max_class_loss=None)
        elif drawn and precision != "fp32":
            agreement = round(1 - _DRAWN_SCENE_FACTOR * (1 - gate.min_agreement), 6)
            gate = replace(_gate_for_agreement(agreement), max_logit_error=gate.max_logit_error)
        if self.min_agreement is not None:
            if self.min_agreement < GATES[precision].min_agreement:
                gate = _gate_for_agreement(self.min_agreement)
            gate = replace(gate, min_agreement=float(self.min_agreement))
        if self.max_logit_error is not None:
            gate = replace(gate, max_logit_error=float(self.max_logit_error))
        drop = GATES[precision].max_miou_drop if self.max_miou_drop is None else self.max_miou_drop
        return replace(
            gate,
            max_miou_drop=float(drop),
            max_class_drop=self._drops().get(None),
            max_class_drops=self._named_drops(classes),
            min_miou=self.min_miou,
        )

    def _drops(self) -> Mapping[str | None, float]:
        if isinstance(self.max_class_drop, Mapping):
            return self.max_class_drop
        return {} if self.max_class_drop is None else {None: self.max_class_drop}

    def _named_drops(self, classes: Sequence[str]) -> dict[str, float]:
        known, drops = {canonical(name): name for name in classes}, {}
        for given, points in self._drops().items():
            if given is None:
                continue
            if (name := known.get(canonical(str(given)))) is None:
                raise PidnetError(
                    f"--max-class-drop names {given!r}, and the classes are {', '.join(classes)}"
                )
            drops[name] = float(points)
        return drops

    def _label_limits(self) -> list[tuple[str, float]]:
        limits = [("--max-miou-drop", self.max_miou_drop), ("--min-miou", self.min_miou)]
        limits += [("--max-class-drop", points) for points in self._drops().values()]
        return [(option, value) for option, value in limits if value is not None]


def _within(value: object, highest: float) -> bool:
    return isinstance(value, Real) and 0 <= float(value) <= highest


def _gate_for_agreement(agreement: float) -> Gate:
    """Return the strictest default gate that allows this agreement, or else INT8's, loosened."""
    for gate in GATES.values():
        if gate.min_agreement <= agreement:
            return replace(gate, min_agreement=agreement)
    assert gate.max_class_loss is not None
    assert gate.max_logit_error is not None
    factor = (1 - agreement) / (1 - gate.min_agreement)
    loss = round(min(factor * gate.max_class_loss, _LOOSEST_CLASS_LOSS), 2)
    return replace(
        gate,
        min_agreement=agreement,
        max_class_loss=loss if agreement else None,
        max_logit_error=round(math.sqrt(factor) * gate.max_logit_error, 2),
    )
