"""The package as users get it: built from its sdist, in a new environment without the extras."""

import ast
import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import jsonschema
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import forecheck
from support.bounds import EXTRAS, RUNTIME, oldest
from support.gguf_files import write_gguf
from support.models import write_tiny
from support.servers import serving
from support.structures import SCHEMA, terse

# The oldest releases have no wheels for the newest Pythons.
PINS = oldest(RUNTIME) if sys.version_info < (3, 12) else []


def test_it_runs_outside_the_checkout_on_its_oldest_dependencies_without_pytorch(tiny, engine, tmp_path, monkeypatch):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout

    run(sys.executable, "-m", "build", "--sdist", "--outdir", "dist", Path(__file__).parents[1])
    run(sys.executable, "-m", "venv", "--without-pip", "new")
    programs = tmp_path / "new" / "bin"
    # The other tests run the optimised core, which takes minutes to compile. Optimising changes no bit of an answer.
    monkeypatch.setenv("SKBUILD_CMAKE_DEFINE", "CMAKE_CXX_FLAGS_RELEASE=-O0;FORECHECK_WERROR=ON")
    # They also run GCC's build, so this one shows that Clang compiles every kernel path without a warning.
    if shutil.which("clang++") or os.environ.get("CI"):
        monkeypatch.setenv("CXX", "clang++")
    pip = sys.executable, "-m", "pip", "--python", programs / "python"
    run(*pip, "install", "--quiet", "--no-compile", *(tmp_path / "dist").iterdir(), *PINS)
    assert "torch" not in run(*pip, "list")
    page = Path(forecheck.__file__).parent / "server" / "page"
    installed = (tmp_path / "new").glob("lib/*/site-packages/forecheck/server/page/*")
    assert {file.name for file in installed} == {file.name for file in page.iterdir()}

    output = run(programs / "forecheck", "generate", "<s>", "-m", tiny, "--seed", "0", "--max-tokens", "9", "--json")
    expected = engine.generate([{"role": "user", "content": "<s>"}], seed=0, max_tokens=9)
    assert json.loads(output)["token_ids"] == expected.token_ids
    roomy = write_tiny(tmp_path / "roomy", max_position_embeddings=4096)  # for the built-in prompts
    assert "overall" in run(programs / "forecheck", "bench", "-m", roomy, "--max-tokens", "2", "--json")
    assert "standard input" in run(programs / "forecheck", "generate", "--help")

    with serving("-m", write_gguf(tiny, tmp_path / "tiny.gguf"), program=programs / "forecheck") as server:
        chunks = server.client.chat.completions.create(
            model="tiny",
            messages=[{"role": "user", "content": "hello"}],
            response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}},
            seed=0,
            logit_bias=terse(),
            stream=True,
        )
        jsonschema.validate(json.loads("".join(chunk.choices[0].delta.content or "" for chunk in chunks)), SCHEMA)


def test_every_imported_package_is_declared_with_a_lower_bound():
    imported = set()
    for path in Path(forecheck.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                imported |= {module.partition(".")[0] for module in modules}
    requirements = RUNTIME + [each for name, extra in EXTRAS.items() if name != "dev" for each in extra]
    declared = {canonicalize_name(Requirement(each).name) for each in requirements if ">=" in each}
    outside = imported - sys.stdlib_module_names - {"forecheck", "_typeshed"}  # which only type checkers import
    providers = packages_distributions()
    assert {canonicalize_name(providers[module][0]) for module in outside} == declared


def test_every_public_name_resolves():
    assert [getattr(forecheck, name).__name__ for name in forecheck.__all__] == forecheck.__all__
