"""API and ABI compatibility: C programs and Python scripts written for the release run on today's library."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from versions import RELEASE, TODAY, both_directions, either_version, needs_release

pytestmark = needs_release

HERE = Path(__file__).parent
TIMEOUT_S = 60


def exported_symbols(version):
    lines = subprocess.check_output(["nm", "--dynamic", "--defined-only", version.library], text=True).splitlines()
    return {line.split()[-1] for line in lines}


def test_every_symbol_of_the_release_is_still_exported():
    released = exported_symbols(RELEASE)
    assert "apiary_step" in released
    assert released - exported_symbols(TODAY) == set()


def header_layout(version, folder):
    """Returns what the compiler makes of apiary.h: {struct or struct.field: (offset, size)} and {enumerator: value}."""
    header = re.sub(r"//.*", "", (version.source / "api/apiary.h").read_text())
    header = re.sub(r"\(\*(\w+)\)\([^)]*\)", r"\1", header)  # Reduce a function pointer to its name.
    rows = {name: (name, 0) for name in re.findall(r"^ +(APIARY_\w+)", header, re.MULTILINE)}
    for struct, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", header, re.DOTALL):
        rows[struct] = (0, f"sizeof({struct})")
        for field in re.findall(r"(\w+)(?:\[\w+\])?[,;]", body):
            rows[f"{struct}.{field}"] = (f"offsetof({struct}, {field})", f"sizeof((({struct} *)0)->{field})")
    prints = "".join(f'printf("%d %d\\n", (int){first}, (int){second});\n' for first, second in rows.values())
    (folder / "layout.c").write_text(f"#include <apiary.h>\n#include <stdio.h>\nint main(void) {{\n{prints}}}\n")
    subprocess.run(["cc", "-I", version.source / "api", "layout.c", "-o", "layout"], cwd=folder, check=True)
    lines = subprocess.check_output([folder / "layout"], text=True).splitlines()
    numbers = {name: tuple(map(int, line.split())) for name, line in zip(rows, lines, strict=True)}
    enumerators = {name: numbers.pop(name)[0] for name in rows if name.isupper()}
    return numbers, enumerators


def test_structs_and_enums_only_grow_at_their_ends(tmp_path):
    (old, old_enumerators), (new, new_enumerators) = (header_layout(each, tmp_path) for each in (RELEASE, TODAY))
    assert old["apiary_step_options.timeout_s"] == (32, 8) and old_enumerators["APIARY_PARTIAL"] == 2
    assert old_enumerators.items() <= new_enumerators.items()
    # A struct may grow if it starts with its size, or if only the library allocates it.
    may_grow = {name for name in old if old.get(f"{name}.size") == (0, 8)} | {"apiary_entry", "apiary_member"}
    assert {name: new.get(name) for name in old.keys() - may_grow} == {
        name: old[name] for name in old.keys() - may_grow
    }
    for name in new.keys() - old.keys():
        struct = name.split(".")[0]
        if struct in old:
            assert new[name][0] >= old[struct][1], f"{name} lies in padding, which old programs may leave uninitialized"


def compile_for_release(source, folder):
    """Builds a program with the release's header and library. LD_LIBRARY_PATH decides which library it runs with."""
    flags = ["-I", RELEASE.source / "api", "-L", RELEASE.library.parent, "-lapiary"]
    subprocess.run(["cc", source, "-o", folder / "program", *flags], check=True)
    return folder / "program"


def loading_library_of(version):
    """Returns an environment in which a C program loads that version's library."""
    assert (version.library.parent / "libapiary.so.0").exists(), "the soname has changed"
    return os.environ | {"LD_LIBRARY_PATH": str(version.library.parent)}


@both_directions("first", "second")
def test_the_c_example_of_the_release_averages_across_the_two_libraries(tmp_path, first, second):
    program = compile_for_release(RELEASE.source / "examples/average.c", tmp_path)
    with subprocess.Popen([program, "1"], env=loading_library_of(first), stdout=subprocess.PIPE, text=True) as waiting:
        try:
            command = [program, "4", waiting.stdout.readline().strip()]
            output = subprocess.check_output(command, env=loading_library_of(second), text=True, timeout=TIMEOUT_S)
            assert waiting.wait(TIMEOUT_S) == 0
            assert output.splitlines()[-1] == waiting.stdout.read().strip() == "2.5 2.5 2.5 2.5"
        finally:
            waiting.kill()


# The run with the release's library shows that the program expects only what the release did.
@either_version("library")
def test_a_c_program_for_the_release_uses_its_whole_header(tmp_path, release_identity, library):
    program = compile_for_release(HERE / "release_program.c", tmp_path)
    subprocess.run(
        [program, *release_identity], cwd=tmp_path, env=loading_library_of(library), timeout=TIMEOUT_S, check=True
    )


def loading_package_of(package, library):
    """Returns an environment in which a Python script imports one version's package on one version's library."""
    return os.environ | {"PYTHONPATH": str(package.python_path), "APIARY_LIBRARY": str(library.library)}


@pytest.mark.parametrize(
    ("package", "library"), [(RELEASE, RELEASE), (RELEASE, TODAY), (TODAY, TODAY)], ids=lambda version: version.name
)
def test_a_python_script_for_the_release_uses_its_whole_package(tmp_path, release_identity, package, library):
    command = [sys.executable, HERE / "release_script.py", *release_identity]
    subprocess.run(command, cwd=tmp_path, env=loading_package_of(package, library), timeout=TIMEOUT_S, check=True)


def test_the_diloco_example_of_the_release_runs_on_todays_package_beside_a_peer_of_the_release(tmp_path):
    command = [sys.executable, RELEASE.source / "examples/diloco.py", "--shard", "0", "--workers", "2", "--rounds", "3"]
    command += ["--out", tmp_path / "weights.pt"]
    tensors = [torch.zeros(shape) for shape in [(64, 16), (64,), (4, 64), (4,)]]
    with subprocess.Popen(command, env=loading_package_of(TODAY, TODAY), stdout=subprocess.PIPE, text=True) as worker:
        try:
            with RELEASE.package.DHT(worker.stdout.readline().split()) as dht:
                options = {"prefix": "diloco", "target_group_size": 2, "compression": "float16"}
                averager = RELEASE.package.DecentralizedAverager(tensors, dht, **options)
                for number in range(3):
                    assert list(averager.step(number, weight=0.01, timeout=TIMEOUT_S).values()) == [number] * 2
                assert worker.wait(TIMEOUT_S) == 0
            rounds = [json.loads(line) for line in worker.stdout]
        finally:
            worker.kill()
    assert [(line["round"], line["group"]) for line in rounds] == [(1, 2), (2, 2), (3, 2)]
    assert rounds[-1]["held_out_loss"] < rounds[0]["held_out_loss"]
    torch.testing.assert_close(tensors, list(torch.load(tmp_path / "weights.pt").values()), atol=2e-3, rtol=0)
