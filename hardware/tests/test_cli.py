"""The installed command, as a user runs it."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from forecheck_core.programs.reference import QEMU_CPU
from forecheck_core.tools import run_yosys
from machines import COMMAND, SMALL, SMALL_FLAGS, command, program_of, run

EXAMPLE = Path(__file__).parents[1] / "examples" / "primes.c"
PRIMES = b"There are 669 primes below 5000.\n"


@pytest.fixture
def greeting(tmp_path):
    path = tmp_path / "greeting.c"
    path.write_text("""
        long write(int, const void *, unsigned long);
        int main(void) { write(1, "out\\xff", 4); write(2, "err", 3); return 256 + 7; }""")
    return path


def test_passes_on_the_output_and_the_status(greeting):
    done = command("run", greeting)
    assert (done.returncode, done.stdout) == (7, b"out\xff")
    assert done.stderr.endswith(b"err")


def test_the_same_elf_runs_here_and_under_qemu(tmp_path):
    elf, stats = tmp_path / "primes", tmp_path / "stats.json"
    assert command("compile", EXAMPLE, "-o", elf).returncode == 0
    assert subprocess.run(["qemu-riscv32", "-cpu", QEMU_CPU, elf], capture_output=True).stdout == PRIMES
    figures = []
    for flags in (["--fault-rate", 0.01, "--seed", 3], ["--checkers-only"]):
        done = command("run", elf, *flags, "--stats", stats)
        assert (done.returncode, done.stdout) == (0, PRIMES)
        figures.append(json.loads(stats.read_text()))
    faulty, alone = figures
    assert faulty["instructions"] == alone["instructions"]
    assert faulty["faults_injected"] > faulty["recoveries"] > 0
    assert 0 < faulty["recovery_cycles"] < faulty["fast_cycles"] < alone["fast_cycles"] / 10
    assert alone["fast_cycles"] >= 20 * alone["instructions"]


def test_the_governor_spends_a_margin_with_no_ratio_given(tmp_path):
    stats, governing = tmp_path / "stats.json", ["--error-target", 1e-3, "--margin", 1.9]
    assert command("run", EXAMPLE, "--machine", "practical", *governing, "--stats", stats).stdout == PRIMES
    assert 0.48 < json.loads(stats.read_text())["shortest_period"] < 0.5


def test_a_short_period_makes_errors_that_only_the_checkers_remove(tmp_path):
    stats = tmp_path / "stats.json"
    assert command("run", EXAMPLE, "--machine", "practical", "--period", 0.75, "--stats", stats).stdout == PRIMES
    assert json.loads(stats.read_text())["recoveries"] > 100
    unchecked = command(
        "run", EXAMPLE, "--machine", "practical", "--period", 0.75, "--no-check", "--max-instructions", 200_000
    )
    assert unchecked.stdout != PRIMES


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--checkers", 0], "--checkers"),
        (["--clock-ratio", 0], "--clock-ratio"),
        (["--fault-rate", 2], "--fault-rate"),
        (["--fault-rate", "nan"], "--fault-rate"),
        (["--no-check", "--checkers-only"], "nothing to run"),
        (["--explain", "--no-check"], "describes recoveries"),
        (["--omit", "nan", "--no-omissions"], "contradict"),
        (["--error-target", 0.001, "--period", 0.9], "sets the period itself"),
        (["--stats", "/"], "it is a directory"),
        (["--stats", "/no/such/stats.json"], "there is no folder"),
    ],
)
def test_refuses_bad_options_before_running(greeting, arguments, cause):
    done = command("run", greeting, *arguments)
    assert (done.returncode, done.stdout) == (2, b"")
    assert cause in done.stderr.decode()
    assert b"Traceback" not in done.stderr


def test_never_writes_over_the_program(greeting):
    source = greeting.read_text()
    for arguments in (["run", "--stats"], ["compile", "-o"], ["waveform", "-o"]):
        assert b"the program itself" in command(*arguments, greeting, greeting).stderr
    assert greeting.read_text() == source


def test_a_files_name_stays_text(tmp_path):
    path = tmp_path / "\x1b[2J"
    path.write_text("no ELF")
    done = command("run", path)
    assert done.returncode == 2
    assert rb"\x1b[2J" in done.stderr and b"\x1b" not in done.stderr


def test_a_failed_run_still_leaves_its_figures(tmp_path):
    (tmp_path / "bad").write_bytes(program_of("nop\nnop\n.word 0").elf)
    done = command("run", tmp_path / "bad", "--stats", tmp_path / "stats.json")
    assert done.returncode == 2
    assert re.search(rb"Error: Illegal instruction 0x00000000 at PC 0x\w{8}\.\n$", done.stderr)
    assert json.loads((tmp_path / "stats.json").read_text())["instructions"] == 2


def test_stops_quietly_when_its_reader_does(tmp_path):
    (tmp_path / "yes").write_bytes(program_of("1: li a0, 1\nmv a1, sp\nli a2, 4096\nli a7, 64\necall\nj 1b").elf)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([COMMAND, "run", tmp_path / "yes", "--max-instructions", "9999"], **pipes) as process:
        assert process.stdout.read(1) == b"\1"  # argc
        process.stdout.close()
        assert b"Error" not in process.stderr.read()


def test_names_a_missing_tool(tmp_path):
    (tmp_path / "program").write_bytes(program_of("nop").elf)
    done = command("run", tmp_path / "program", PATH=str(tmp_path), FORECHECK_CORE_CACHE=str(tmp_path / "cache"))
    assert done.returncode == 2
    assert b"apt-get install verilator" in done.stderr


def test_a_waveform_holds_the_cycles_asked_for(tmp_path):
    program, wave = program_of("li t0, 900\n1: addi t0, t0, -1\nbnez t0, 1b"), tmp_path / "a wave.vcd"
    (tmp_path / "program").write_bytes(program.elf)
    window = ["--first-cycle", 100, "--cycles", 60, "--checkers", 1, "--clock-ratio", 4]
    assert command("waveform", tmp_path / "program", "-o", wave, *window).returncode == 0
    text = wave.read_text()

    def values(name):
        code = re.escape(re.search(rf"\$var wire +\d+ (\S+) {name} ", text)[1])
        return [int(bits, 2) for bits in re.findall(rf"^b?([01]+) ?{code}$", text, re.MULTILINE)]

    assert [int(time) for time in re.findall(r"^#(\d+)$", text, re.MULTILINE)] == list(range(200, 320))
    assert (sum(values("fast_clock")), sum(values("slow_clock"))) == (60, 15)
    assert {4 * pc for pc in values("pc")} == {program.entry + 4, program.entry + 8}


def test_the_verilog_stands_alone_and_every_fast_flip_flop_can_be_upset(tmp_path):
    (tmp_path / "system.v").write_bytes(command("verilog", *SMALL_FLAGS).stdout)
    script = "read_verilog system.v; hierarchy -check -top forecheck_system; proc; memory_collect; check -assert"
    run_yosys(f"{script}; write_json system.json", tmp_path)
    bits = 0
    for name, module in json.loads((tmp_path / "system.json").read_text())["modules"].items():
        # Yosys adds flip-flops of its own for a memory's ports, which drive no wire of the source.
        named = {bit for net in module["netnames"].values() if not net["hide_name"] for bit in net["bits"]}
        for cell in module["cells"].values():
            assert "latch" not in cell["type"]
            if re.match(r"forecheck_system\.(core|queue)", name):
                if cell["type"] == "$dff":
                    bits += len(named.intersection(cell["connections"]["Q"]))
                if cell["type"] == "$mem_v2" and int(cell["parameters"]["WR_PORTS"], 2):
                    bits += int(cell["parameters"]["WIDTH"], 2) * int(cell["parameters"]["SIZE"], 2)
    assert run(program_of("nop"), SMALL).faulty_bits == bits
