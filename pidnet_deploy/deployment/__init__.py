"""From weights to the fastest engine inside an accuracy budget, with the proof."""
