"""Seconds from a stroke's arrival in the kernel to the new images leaving it: python tests/benchmarks/painting.py

With --cpu they are CPU seconds.
"""

import statistics
import sys
import tempfile
import time

import csslib
from csslib.tools import practice


def time_message(painter, clock=time.perf_counter, **message):
    """Handle a front-end message and its job. Returns the seconds until the overlay and the thumbnails were sent."""
    started, seconds = clock(), {}

    def record_change(change):
        seconds[change.name] = clock() - started

    painter.observe(record_change, ["overlay", "thumbnails"])
    painter._handle_message(painter, {"id": "0"} | message, [])
    step = None
    while step != painter.job_step:
        step = painter.job_step
        painter._handle_message(painter, {"action": "continue", "step": step}, [])
    painter.unobserve(record_change, ["overlay", "thumbnails"])
    assert not painter.error, painter.error
    return seconds


if __name__ == "__main__":
    clock = time.process_time if "--cpu" in sys.argv else time.perf_counter
    with tempfile.TemporaryDirectory() as out:
        painter = csslib.teach(practice.unlabelled_divers(), practice.first_model(), out)
        opening = time_message(painter, clock, action="show")
        print("opening:", {name: round(value, 2) for name, value in opening.items()})
        strokes = []
        for index, stem in enumerate(2 * list(painter.painting.files)[:5]):
            time_message(painter, action="show", stem=stem)
            points = [(40 + 20 * index, 40), (60 + 20 * index, 120)]
            stroke = {"id": index, "stem": stem, "name": "diver", "points": points, "width": 10}
            strokes.append(time_message(painter, clock, action="paint", **stroke))
        medians = {name: statistics.median(sent[name] for sent in strokes if name in sent) for name in opening}
        print("a stroke, median of 10:", {name: round(value, 2) for name, value in medians.items()})
