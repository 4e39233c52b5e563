"""How far an engine may stray from its baseline. docs/gate.md explains each limit."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec import Struct

from pidnet_deploy.artifacts.card import Precision
from pidnet_deploy.evaluation.comparison import Comparison

_CLASS_DROP_FACTOR = 5  # a class's default limit, in budgets for the mean
_NOISE_CELLS = 2  # of the logits; rounding can move this much of any class
_MOST_SHIFT = 0.5  # cells
_FEW_IMAGES = 10  # distinct ones
_MOST_NAMED = 8


class Gate(Struct, frozen=True, kw_only=True):
    """The limits. Drops are in points of IoU, and None turns a check off."""

    min_agreement: float  # the share of pixels, from 0 to 1
    max_class_loss: float | None  # the share of the baseline's pixels of one class
    max_logit_error: float | None  # of one class, as a share of the logits' size
    max_miou_drop: float
    max_class_drop: float | None = None  # None follows `max_miou_drop`, and allows for noise
    max_class_drops: dict[str, float] = {}  # for single classes
    min_miou: float | None = None

    def failures(self, found: Comparison) -> list[str]:
        """Say what is outside the gate. The engine passes if nothing is."""
        failures = [*self._mask_failures(found), *self._logit_failures(found)]
        failures += self._label_failures(found)
        if failures or not self._unproven(found):
            return failures
        # What these images can show is whether the masks are as close as a sound engine's.
        return [
            f"{self._too_few(found)}, and the masks differ too much to pass without that proof"
            f" ({reason}); add images, or raise --max-miou-drop to accept that"
            for reason in islice(GATES["int8"]._mask_failures(found), 1)
        ]

    def notes(self, found: Comparison) -> list[str]:
        """Say what the images could not show."""
        if found.distinct_images is None or self.failures(found):
            return []
        notes = []
        if self._unproven(found):
            notes.append(
                f"{self._too_few(found)}; the engine passes as its masks match the baseline's"
            )
        elif found.distinct_images < _FEW_IMAGES:
            notes.append(
                f"{_images_are(found)} too few to prove a small budget for other scenes than these"
            )
        absent = [name for name, one in found.classes.items() if not one.labelled_pixels]
        if absent:
            compared = self.max_class_loss is not None or found.logit_error is not None
            rest = "compared only with the baseline" if compared else "not checked at all"
            notes.append(
                f"the labels have no pixel of {_listed(absent)}: left out of mIoU, and {rest}"
            )
        return notes

    def describe(self, found: Comparison) -> str:
        """Say what is asked of an engine, as far as these images and this baseline allow."""
        parts = []
        if self.min_agreement:
            parts.append(f"at least {self.min_agreement:.2%} of pixels agree")
        if self.max_class_loss is not None:
            parts.append(f"each class keeps {1 - self.max_class_loss:.0%} of its pixels")
        if self.max_logit_error is not None and found.logit_error is not None:
            parts.append(f"each class's logits are within {100 * self.max_logit_error:.3g}%")
        if found.miou_drop is not None:
            own = "".join(f", {name} by {most:g}" for name, most in self.max_class_drops.items())
            parts.append(
                f"mIoU drops by at most {self.max_miou_drop:g}, a class's IoU by"
                f" {self._usual_class_drop():g}{own}"
            )
            if self.min_miou is not None:
                parts.append(f"mIoU is at least {self.min_miou:g}")
        return "; ".join(parts) or "nothing"

    def _mask_failures(self, found: Comparison) -> Iterator[str]:
        if found.agreement < self.min_agreement:
            yield f"{found.agreement:.3%} of pixels agree, and {self.min_agreement:.2%} must"
        if self.max_class_loss is None:
            return
        noise = _noise_pixels(found) * math.sqrt(found.images)
        kept = {
            name: 1 - one.lost_pixels / one.baseline_pixels
            for name, one in found.classes.items()
            if one.lost_pixels - noise > self.max_class_loss * one.baseline_pixels
        }
        if kept:
            named = [
                f"{name} keeps {kept[name]:.1%}" for name in sorted(kept, key=kept.__getitem__)
            ]
            yield (
                f"of its pixels in the baseline's masks, {_listed(named)}, and a class must keep"
                f" {1 - self.max_class_loss:.0%} (which follows --min-agreement)"
            )

    def _logit_failures(self, found: Comparison) -> Iterator[str]:
        if self.max_logit_error is None or found.logit_shift is None:
            return
        down, across = found.logit_shift
        if max(abs(down), abs(across)) > _MOST_SHIFT:
            yield f"the logits are shifted, by {down:.1f} cells down and {across:.1f} to the right"
        errors = {name: one.logit_error or 0 for name, one in found.classes.items()}
        wrong = [name for name in errors if errors[name] > self.max_logit_error]
        if wrong:
            wrong.sort(key=errors.__getitem__, reverse=True)
            whose = "every class" if 2 < len(wrong) == len(errors) else _listed(wrong)
            yield (
                f"the logits of {whose} differ from the baseline's by up to {errors[wrong[0]]:.1%}"
                f" of their size, and may differ by {100 * self.max_logit_error:.3g}%"
                " (--max-logit-error)"
            )

    def _label_failures(self, found: Comparison) -> Iterator[str]:
        if found.miou is None or found.miou_drop is None:
            return
        if _exceeds(found.miou_drop, self.max_miou_drop):
            yield (
                f"mIoU drops by {found.miou_drop:.3f} ({format_interval(found)}), and may drop by"
                f" {self.max_miou_drop:g}"
            )
        if self.min_miou is not None and _exceeds(self.min_miou, found.miou):
            yield f"mIoU is {found.miou:.2f}, and must be at least {self.min_miou:g}"
        drops = {}
        for name, one in found.classes.items():
            if one.iou is None or one.baseline_iou is None:
                continue
            limit = self.max_class_drops.get(name, self._usual_class_drop())
            if self.max_class_drop is None and name not in self.max_class_drops:
                limit += 100 * _noise_pixels(found) / one.labelled_pixels
            if _exceeds(drop := one.baseline_iou - one.iou, limit):
                drops[f"{drop:.2f} for {name} (limit {round(limit, 2):g})"] = drop
        if drops:
            yield f"IoU drops by {_listed(sorted(drops, key=drops.__getitem__, reverse=True))}"

    def _usual_class_drop(self) -> float:
        if self.max_class_drop is None:
            return min(_CLASS_DROP_FACTOR * self.max_miou_drop, 100)
        return self.max_class_drop

    def _unproven(self, found: Comparison) -> bool:
        """Say whether the interval reaches past the budget."""
        interval = found.miou_drop_interval
        return interval is not None and _exceeds(interval[1], self.max_miou_drop)

    def _too_few(self, found: Comparison) -> str:
        return (
            f"{_images_are(found)} too few to prove that mIoU drops by at most"
            f" {self.max_miou_drop:g} ({format_interval(found)})"
        )


GATES: dict[Precision, Gate] = {  # from the finest precision to the coarsest
    "fp32": Gate(
        min_agreement=0.9999, max_class_loss=0.01, max_logit_error=0.002, max_miou_drop=0.02
    ),
    "fp16": Gate(min_agreement=0.995, max_class_loss=0.1, max_logit_error=0.06, max_miou_drop=0.2),
    "bf16": Gate(min_agreement=0.995, max_class_loss=0.1, max_logit_error=0.06, max_miou_drop=0.2),
    "int8": Gate(min_agreement=0.98, max_class_loss=0.25, max_logit_error=0.17, max_miou_drop=0.5),
}


def format_interval(found: Comparison) -> str:
    """Write the confidence interval of the mIoU drop."""
    low, high = (round(bound, 2) + 0 for bound in found.miou_drop_interval or (0, 0))
    return f"95% interval {low:.2f} to {high:.2f}"


def _images_are(found: Comparison) -> str:
    if round(distinct := found.distinct_images or 0) < 0.75 * found.images:
        return f"{found.images} similar images, worth about {distinct:.0f} distinct, are"
    return "one image is" if found.images == 1 else f"{found.images} images are"


def _exceeds(value: float, limit: float) -> bool:
    """Compare to the places that are shown, so that FP32's rounding does not break a limit of 0."""
    return value - limit > 0.005


def _noise_pixels(found: Comparison) -> float:
    return _NOISE_CELLS * max(found.cell_pixels, 64)


def _listed(items: Sequence[str]) -> str:
    *others, last = [*items[:_MOST_NAMED], f"{len(items) - _MOST_NAMED} more"][: len(items)]
    return f"{', '.join(others)} and {last}" if others else last
