"""constraints.txt pins all that the Makefile installs, so that no one's new release can break its targets."""

import sys

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.reference import ROOT

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest depends on it there

SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
SYSTEMS = {
    "linux": {"platform_system": "Linux", "os_name": "posix", "platform_machine": "x86_64"},
    "darwin": {"platform_system": "Darwin", "os_name": "posix", "platform_machine": "arm64"},
    "win32": {"platform_system": "Windows", "os_name": "nt", "platform_machine": "AMD64"},
}


def requirements_in(name):
    lines = (line.partition("#")[0].strip() for line in (ROOT / name).read_text().splitlines())
    return [Requirement(line) for line in lines if line]


def wanted():
    project = SETTINGS["project"]
    groups = [SETTINGS["build-system"]["requires"], project["dependencies"], *project["optional-dependencies"].values()]
    declared = [Requirement(line) for group in groups for line in group]
    return [each for each in declared if each.name != project["name"]] + requirements_in("constraints.in")


def those_for(environment, requirements):
    return [each for each in requirements if each.marker is None or each.marker.evaluate(environment)]


def version_of(pin):
    (specifier,) = pin.specifier
    assert specifier.operator == "==" and pin.url is None, f"{pin} is no exact version"
    return specifier.version


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13"])
def test_each_dependency_has_one_pin_within_its_range(python, system):
    environment = {"python_version": python, "python_full_version": f"{python}.0", "sys_platform": system}
    environment |= SYSTEMS[system]
    pins = those_for(environment, requirements_in("constraints.txt"))
    versions = {canonicalize_name(pin.name): version_of(pin) for pin in pins}
    assert len(versions) == len(pins)
    for requirement in those_for(environment, wanted()):
        version = versions.get(canonicalize_name(requirement.name))
        assert version and version in requirement.specifier, f"{requirement} has the pin {version}: run make lock"


def test_the_oldest_pins_are_the_lower_bounds_of_the_package():
    oldest = {pin.name: version_of(pin) for pin in requirements_in("tests/oldest.txt")}
    for requirement in map(Requirement, SETTINGS["project"]["dependencies"]):
        (bound,) = (specifier.version for specifier in requirement.specifier if specifier.operator == ">=")
        assert oldest[requirement.name] in Requirement(f"{requirement.name}=={bound}").specifier
