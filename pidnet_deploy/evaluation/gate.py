"""The pass or fail test of an engine against its baseline. docs/gate.md explains each limit."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec import Struct

from pidnet_deploy.artifacts.card import Precision
from pidnet_deploy.evaluation.comparison import Comparison

_CLASS_DROP_FACTOR = 5  # a class's default limit on its IoU drop is this times the mIoU's
_NOISE_CELLS = 2  # rounding alone can change this many cells of the logits, for any class
_MAX_SHIFT = 0.5  # cells
_FEW_IMAGES = 10  # distinct images
_MAX_NAMED = 8


class Gate(Struct, frozen=True, kw_only=True):
    """The limits. Drops are in points of IoU, and None turns a check off."""

    min_agreement: float  # the share of pixels, from 0 to 1
    max_class_loss: float | None  # the share of the baseline's pixels of one class
    max_logit_error: float | None  # of one class, as a share of the logits' size
    max_miou_drop: float
    max_class_drop: float | None = None  # None takes the default, and allows for rounding
    max_class_drops: dict[str, float] = {}  # by class name
    min_miou: float | None = None

    def failures(self, result: Comparison, *, needs_proof: bool = True) -> list[str]:
        """Describe each limit that is broken. The engine passes if there is none.

        Without `needs_proof`, the mIoU drop's confidence interval may reach past its limit.
        """
        failures = [*self._mask_failures(result), *self._logit_failures(result)]
        failures += self._label_failures(result)
        if failures or not (needs_proof and self._is_inconclusive(result)):
            return failures
        # The images are too few to bound the mIoU drop, so require masks as close as INT8's.
        return [
            f"{self._too_few(result)}, and the masks differ too much to pass without that proof"
            f" ({reason}); add images, or raise --max-miou-drop to accept that"
            for reason in islice(GATES["int8"]._mask_failures(result), 1)
        ]

    def notes(self, result: Comparison, *, needs_proof: bool = True) -> list[str]:
        """Describe what these images could not check, for an engine that passes."""
        if result.distinct_images is None or self.failures(result, needs_proof=needs_proof):
            return []
        notes = []
        if self._is_inconclusive(result) and not needs_proof:
            notes.append(f"{self._too_few(result)}; set --max-miou-drop to require that proof")
        elif self._is_inconclusive(result):
            notes.append(
                f"{self._too_few(result)}; the engine passes as its masks match the baseline's"
            )
        elif result.distinct_images < _FEW_IMAGES:
            notes.append(
                f"{_images_are(result)} too few to prove that other scenes stay inside the budget"
            )
        absent = [name for name, stats in result.classes.items() if not stats.labelled_pixels]
        if absent:
            compared = self.max_class_loss is not None or result.logit_error is not None
            rest = "compared only with the baseline" if compared else "not checked at all"
            notes.append(
                f"the labels have no pixel of {_listed(absent)}: left out of mIoU, and {rest}"
            )
        return notes

    def default_class_drop(self) -> float:
        """Return the IoU that a class with no limit of its own may lose."""
        if self.max_class_drop is None:
            return min(_CLASS_DROP_FACTOR * self.max_miou_drop, 100)
        return self.max_class_drop

    def _mask_failures(self, result: Comparison) -> Iterator[str]:
        if result.agreement < self.min_agreement:
            yield f"{result.agreement:.3%} of pixels agree, and {self.min_agreement:.2%} must"
        if self.max_class_loss is None:
            return
        noise = _noise_pixels(result) * math.sqrt(result.images)
        kept = sorted(
            (1 - stats.lost_pixels / stats.baseline_pixels, name)
            for name, stats in result.classes.items()
            if stats.lost_pixels - noise > self.max_class_loss * stats.baseline_pixels
        )
        if named := [f"{name} keeps {share:.1%}" for share, name in kept]:
            yield (
                f"of its pixels in the baseline's masks, {_listed(named)}, and a class must keep"
                f" {1 - self.max_class_loss:.0%} (a lower --min-agreement loosens this)"
            )

    def _logit_failures(self, result: Comparison) -> Iterator[str]:
        if self.max_logit_error is None or result.logit_shift is None:
            return
        down, right = result.logit_shift
        if max(abs(down), abs(right)) > _MAX_SHIFT:
            yield f"the logits are shifted, by {down:.1f} cells down and {right:.1f} to the right"
        errors = {name: stats.logit_error or 0 for name, stats in result.classes.items()}
        if wrong := [name for name in errors if errors[name] > self.max_logit_error]:
            wrong.sort(key=errors.__getitem__, reverse=True)
            whose = "every class" if 2 < len(wrong) == len(errors) else _listed(wrong)
            yield (
                f"the logits of {whose} differ from the baseline's by up to {errors[wrong[0]]:.1%}"
                f" of their size, and may differ by {100 * self.max_logit_error:.3g}%"
                " (--max-logit-error)"
            )

    def _label_failures(self, result: Comparison) -> Iterator[str]:
        if result.miou is None or result.miou_drop is None:
            return
        if _exceeds(result.miou_drop, self.max_miou_drop):
            yield (
                f"mIoU drops by {result.miou_drop:.3f} ({format_interval(result)}), and may drop by"
                f" {self.max_miou_drop:g}"
            )
        if self.min_miou is not None and _exceeds(self.min_miou, result.miou):
            yield f"mIoU is {result.miou:.2f}, and must be at least {self.min_miou:g}"
        drops = {}
        for name, stats in result.classes.items():
            if stats.iou is None or stats.baseline_iou is None:
                continue
            limit = self.max_class_drops.get(name, self.default_class_drop())
            if self.max_class_drop is None and name not in self.max_class_drops:
                limit += 100 * _noise_pixels(result) / stats.labelled_pixels
            if _exceeds(drop := stats.baseline_iou - stats.iou, limit):
                drops[f"{drop:.2f} for {name} (limit {round(limit, 2):g})"] = drop
        if drops:
            yield f"IoU drops by {_listed(sorted(drops, key=drops.__getitem__, reverse=True))}"

    def _is_inconclusive(self, result: Comparison) -> bool:
        """Say whether the confidence interval of the mIoU drop reaches past its limit."""
        interval = result.miou_drop_interval
        return interval is not None and _exceeds(interval[1], self.max_miou_drop)

    def _too_few(self, result: Comparison) -> str:
        return (
            f"{_images_are(result)} too few to prove that mIoU drops by at most"
            f" {self.max_miou_drop:g} ({format_interval(result)})"
        )


GATES: dict[Precision, Gate] = {  # from the highest precision to the lowest
    "fp32": Gate(
        min_agreement=0.9999, max_class_loss=0.01, max_logit_error=0.002, max_miou_drop=0.02
    ),
    "fp16": Gate(min_agreement=0.995, max_class_loss=0.1, max_logit_error=0.06, max_miou_drop=0.2),
    "bf16": Gate(min_agreement=0.995, max_class_loss=0.1, max_logit_error=0.06, max_miou_drop=0.2),
    "int8": Gate(min_agreement=0.98, max_class_loss=0.25, max_logit_error=0.17, max_miou_drop=0.5),
}


def format_interval(result: Comparison) -> str:
    """Write the confidence interval of the mIoU drop."""
    low, high = (round(end, 2) + 0 for end in result.miou_drop_interval or (0, 0))  # never -0.00
    return f"95% interval {low:.2f} to {high:.2f}"


def _images_are(result: Comparison) -> str:
    if round(distinct := result.distinct_images or 0) < 0.75 * result.images:
        return f"{result.images} similar images, worth about {distinct:.0f} distinct, are"
    return "one image is" if result.images == 1 else f"{result.images} images are"


def _exceeds(value: float, limit: float) -> bool:
    """Compare to the places that are shown, so that FP32's rounding does not break a limit of 0."""
    return value - limit > 0.005


def _noise_pixels(result: Comparison) -> float:
    """Return the pixels that rounding may change. A shrunken mask gets no smaller allowance."""
    return _NOISE_CELLS * max(result.cell_pixels, result.output_stride**2)


def _listed(items: Sequence[str]) -> str:
    if len(items) > _MAX_NAMED:
        items = [*items[:_MAX_NAMED], f"{len(items) - _MAX_NAMED} more"]
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last
