import os
import select
import signal
import termios

import pytest


class Terminal:
    def __init__(self, cli, *arguments):
        self.ours, self.device = os.openpty()
        termios.tcsetwinsize(self.ours, (30, 100))
        self._modes = termios.tcgetattr(self.device)
        self._unread = b""
        self.process = cli.start(
            "shell",
            *arguments,
            env={"TERM": "xterm"},
            preexec_fn=lambda: os.login_tty(os.dup(self.device)),
        )
        self.expect("/workspace")

    def type(self, keys, then=""):
        os.write(self.ours, keys.encode())
        return self.expect(then)

    def expect(self, text):
        while text.encode() not in self._unread:
            assert select.select([self.ours], [], [], 180)[0], self._unread
            self._unread += os.read(self.ours, 65536)
        before, _, self._unread = self._unread.partition(text.encode()) if text else (b"", 0, b"")
        return before

    def is_restored(self):
        return termios.tcgetattr(self.device) == self._modes

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self.ours)
        os.close(self.device)


def test_the_shell_has_a_real_terminal(cli, backend, tmp_path):
    waiter = "(trap 'stty size' WINCH; echo wait$((1+1)); while :; do sleep 0.1; done)\r"
    sleeper = "(echo sleep$((1+1)); exec sleep 1000)\r"
    with Terminal(cli, "--outputs", "out") as terminal:
        assert not terminal.is_restored()
        terminal.type("stty size\r", then="30 100")
        terminal.type(waiter, then="wait2")
        termios.tcsetwinsize(terminal.ours, (40, 120))
        terminal.expect("40 120")
        terminal.type("\x1a", then="Stopped")
        terminal.type("kill -9 %1; wait; echo gone$((1+1))\r", then="gone2")
        terminal.type(sleeper, then="sleep2")
        terminal.type("\x03", then="/workspace")
        terminal.type("echo $? >/outputs/status; exit 3\r", then="Saved")
        assert terminal.process.wait() == 3
        assert terminal.is_restored()
    assert (tmp_path / "out/status").read_text() == "130\n"


@pytest.mark.slow
def test_curses_works_and_the_clipboard_is_out_of_reach(cli):
    with Terminal(cli) as terminal:
        colours = "import curses; curses.setupterm(); print('colours', curses.tigetnum('colors'))"
        terminal.type(f'python -c "{colours}"\r', then="colours 8")
        shown = terminal.type(r"printf '\e]52;c;eA==\a\e[31mred%s' 2" + "\r", then="\x1b[31mred2")
        assert b"\x1b]" not in shown


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["command", "guest"])
def test_the_terminal_is_restored_when_it_is_killed(cli, victim, running_guests):
    with Terminal(cli) as terminal:
        terminal.type(r"printf '\e[?1049h'" + "\r", then="\x1b[?1049h")
        if victim == "command":
            terminal.process.terminate()
        else:
            os.kill(*running_guests(terminal.process.pid), signal.SIGKILL)
        terminal.expect("\x1b[?1049l")
        assert terminal.process.wait() == {"command": 143, "guest": 125}[victim]
        assert terminal.is_restored()


def test_without_a_terminal_it_points_to_run(cli):
    done = cli("shell")
    assert done.returncode == 125
    assert b"run --language bash -" in done.stderr
