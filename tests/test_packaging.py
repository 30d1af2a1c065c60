"""The package as users get it: built from its sdist, in a new environment without the extras."""

import json
import subprocess
import sys
from pathlib import Path

import forecheck
from support.models import SMALL


def test_it_runs_outside_the_checkout_without_pytorch(tiny, engine, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout

    run(sys.executable, "-m", "build", "--sdist", "--outdir", "dist", Path(__file__).parents[1])
    run(sys.executable, "-m", "venv", "new")
    programs = tmp_path / "new" / "bin"
    run(programs / "pip", "install", "--quiet", *(tmp_path / "dist").iterdir())
    assert "torch" not in run(programs / "pip", "list")
    page = Path(forecheck.__file__).parent / "server" / "page"
    installed = (tmp_path / "new").glob("lib/*/site-packages/forecheck/server/page/*")
    assert {file.name for file in installed} == {file.name for file in page.iterdir()}

    output = run(programs / "forecheck", "generate", "<s>", "-m", tiny, "--seed", "0", "--max-tokens", "9", "--json")
    expected = engine.generate([{"role": "user", "content": "<s>"}], seed=0, max_tokens=9)
    assert json.loads(output)["token_ids"] == expected.token_ids
    assert "overall" in run(programs / "forecheck", "bench", "-m", SMALL, "--max-tokens", "2", "--json")


def test_every_public_name_resolves():
    assert [getattr(forecheck, name).__name__ for name in forecheck.__all__] == forecheck.__all__
