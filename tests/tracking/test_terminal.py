"""The one progress display, in a pipe and on a terminal."""

import io
import sys

from ds_dflash.terminal import Terminal


def test_a_pipe_gets_points_with_figures_and_the_end_but_not_every_count(capsys):
    terminal = Terminal()
    for done in range(1, 101):
        terminal.progress("prompt", done, 100)
    for step in (1, 2, 3):
        terminal.progress("step", step, 4, ["loss 1"])
    terminal.close()
    end, first, _, third = capsys.readouterr().out.splitlines()
    assert (end, first) == ("prompt 100/100", "step 1/4  loss 1")
    assert third.startswith("step 3/4  loss 1  0:") and third.endswith(" left")


def test_a_terminal_gets_a_bar_in_which_text_stays_text(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    terminal = Terminal()
    terminal.progress("step", 1, 4, ["[red]loss"])
    terminal.close()
    shown = capsys.readouterr().out
    assert "━" in shown and "step 1/4  [red]loss" in shown


def test_a_message_survives_any_stream_and_commands_no_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    Terminal().say("caf\xe9 \x1b[2J [bold]")
    Terminal(leads=False).say("unheard")
    assert stream.buffer.getvalue() == rb"caf\xe9 \x1b[2J [bold]" + b"\n"
