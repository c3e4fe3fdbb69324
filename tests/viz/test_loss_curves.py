import pandas as pd

from csslib.viz.loss_curves import plot_losses


def test_each_step_shows_the_terms_of_one_phase():
    losses = pd.DataFrame(
        [
            {"step": 0, "phase": "main", "iteration": 1, "segmentation": 2.0},
            {"step": 1, "phase": "warmup", "iteration": 1, "segmentation": 9.0, "decay": 1.0},
            {"step": 1, "phase": "main", "iteration": 1, "segmentation": 1.0, "kd": 0.5},
            {"step": 1, "phase": "main", "iteration": 2, "segmentation": 0.7, "kd": 0.4},
        ]
    )
    chart = plot_losses(losses)
    assert [list(line.get_ydata()) for line in chart.axes[0, 1].lines] == [[1.0, 0.7], [0.5, 0.4]]
    assert [text.get_text() for text in chart.figure.legends[0].texts] == ["segmentation", "kd"]
    assert chart.axes[0, 0].yaxis.get_major_formatter()(0.01) == "0.01"


def test_a_run_without_iterations_gives_an_empty_chart():
    chart = plot_losses(pd.DataFrame({"step": [], "phase": pd.Series(dtype=str), "iteration": []}))
    assert not chart.axes[0, 0].lines and chart._repr_png_().startswith(b"\x89PNG")
