"""Collects the licences of other people's code in the wheel. The build says which, and dpkg has the texts."""

import os
import re
import shutil
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

# Their headers only describe the system that the wheel runs on.
SYSTEM_SOURCES = {"glibc", "linux"}
CUDA_VARIABLE = "APIARY_CUDA_LICENSE"
# Where NVIDIA's installer, Debian packages and Python packages put the licence of the runtime.
CUDA_LICENCES = ["EULA.txt", "/usr/share/doc/*cudart*/copyright", "**/nvidia_cuda_runtime*/**/License.txt"]
INDEX_OPENING = """\
This wheel holds code of other projects. Each line names a file, or "headers" for what is compiled in, then its source
package in the distribution that the wheel was built on, and the licence. There, `apt-get source PACKAGE=VERSION`
fetches the source. Where a licence refers to /usr/share/common-licenses, the text is in common-licenses here.

"""


class UnknownLicence(Exception):
    pass


@dataclass(frozen=True, order=True)
class Package:
    source: str
    version: str
    name: str


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True).stdout


def originals(carried: Path, plain_tree: Path) -> dict[str, Path]:
    """For each library that auditwheel has put into `carried`, the system's file that it is a copy of."""
    needs = output_of("ldd", *(path for path in plain_tree.rglob("*") if path.is_file()))
    by_name = {path.name: path for path in map(Path, map(os.path.realpath, re.findall(r"=> (/.*) \(", needs)))}
    found = {}
    for copy in sorted(carried.iterdir()):
        name = re.sub(r"-[0-9a-f]{8}(?=\.)", "", copy.name, count=1)  # auditwheel adds a hash
        if name not in by_name:
            raise UnknownLicence(f"the wheel carries {copy.name}, and none of its programs or libraries needs {name}")
        found[f"{carried.name}/{copy.name}"] = by_name[name]
    return found


def headers(cmake_dir: Path, root: Path) -> set[Path]:
    """All headers from outside the project that the compilers have read. Some, like xxHash's, are whole libraries."""
    names = set(re.findall(r"^ +(/.*)$", output_of("ninja", "-C", cmake_dir, "-t", "deps"), re.MULTILINE))
    if not names:
        raise UnknownLicence(f"ninja knows of no headers in {cmake_dir}")
    paths = {Path(name).resolve() for name in names}
    return {path for path in paths if not path.is_relative_to(root) and not path.is_relative_to(cmake_dir)}


def of_report(cmake_dir: Path) -> dict[str, Path]:
    """For each library that `results` puts into its reports, a file of its package."""
    rows = [line.split(" ", 1) for line in (cmake_dir / "generated/report_libraries.txt").read_text().splitlines()]
    if not rows:
        raise UnknownLicence("the reports of this wheel would have no charts; install libjs-vega and libjs-d3-format")
    return {f"apiary/bin/results ({name})": Path(path) for name, path in rows}


def cuda_toolkit(cmake_dir: Path) -> Path:
    cache = (cmake_dir / "CMakeCache.txt").read_text()
    found = re.search(r"^CUDAToolkit_BIN_DIR:PATH=(/.*)$", cache, re.MULTILINE)
    if not found:
        raise UnknownLicence(f"{cmake_dir} does not say which toolkit the CUDA module was built with")
    return Path(found[1]).resolve().parent


def cuda_licence(toolkit: Path) -> Path:
    if named := os.environ.get(CUDA_VARIABLE):
        if not Path(named).is_file():
            raise UnknownLicence(f"{CUDA_VARIABLE} names {named}, which is no file")
        return Path(named)
    for pattern in CUDA_LICENCES:
        for path in sorted((Path("/") if pattern.startswith("/") else toolkit).glob(pattern.lstrip("/"))):
            return path
    raise UnknownLicence(f"the CUDA toolkit in {toolkit} has no licence file; name it in {CUDA_VARIABLE}")


def owners(paths: set[Path]) -> dict[Path, Package]:
    """Leaves out the files that no package has."""
    # dpkg may know a file of /usr/lib by its older name in /lib.
    aliases = {alias: path for path in paths for alias in (str(path), str(path).removeprefix("/usr"))}
    found = re.findall(r"^([^ ,]+)(?:, \S+)*: (/.*)$", output_of("dpkg-query", "--search", *aliases), re.MULTILINE)
    columns = "${source:Package} ${source:Version} ${Package}"
    packages = {
        name: Package(*output_of("dpkg-query", "--show", "--showformat", columns, name).split())
        for name in {name for name, _ in found}
    }
    return {aliases[alias]: packages[name] for name, alias in found if alias in aliases}


def copy_licence(package: Package, folder: Path) -> str:
    original = Path("/usr/share/doc", package.name, "copyright")
    if not original.is_file():
        raise UnknownLicence(f"{original} is missing; install {package.name} again, with its documentation")
    shutil.copyfile(original, folder / f"{package.source}.txt")
    for name in re.findall(r"/usr/share/common-licenses/([\w.+-]*\w)", original.read_text(errors="replace")):
        if (common := Path("/usr/share/common-licenses", name)).is_file():
            (folder / "common-licenses").mkdir(exist_ok=True)
            shutil.copyfile(common, folder / "common-licenses" / name)
    return f"{package.source}.txt"


def write(folder: Path, carried: dict[str, Path], compiled_in: set[Path], toolkit: Path | None) -> None:
    """Writes the texts and INDEX.txt. Code of unknown origin is an error, since the wheel could not be passed on."""
    folder.mkdir(exist_ok=True)
    package_of = owners({*carried.values(), *compiled_in})
    of_toolkit = {path for path in compiled_in - package_of.keys() if toolkit and path.is_relative_to(toolkit)}
    if strays := sorted({*carried.values(), *compiled_in} - package_of.keys() - of_toolkit):
        raise UnknownLicence(f"{strays[0]} is in the wheel but in no Debian package, so its licence is not known")

    uses: dict[Package, list[str]] = defaultdict(list)
    for name, path in carried.items():
        uses[package_of[path]].append(name)
    for package in sorted({package_of[path] for path in compiled_in - of_toolkit}):
        if package.source not in SYSTEM_SOURCES | {known.source for known in uses}:
            uses[package].append("headers")
    lines = [
        f"{use}  {package.source}={package.version}  {copy_licence(package, folder)}"
        for package in sorted(uses)
        for use in uses[package]
    ]
    if toolkit:
        shutil.copyfile(cuda_licence(toolkit), folder / "nvidia-cuda.txt")
        lines.append("apiary/libapiary_cuda.so  NVIDIA's CUDA runtime, linked statically  nvidia-cuda.txt")
    (folder / "INDEX.txt").write_text(INDEX_OPENING + "\n".join(lines) + "\n")
