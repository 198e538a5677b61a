"""For maintainers: lists the changes in the functions of torch that the plug-in depends on.

python -m dimwise.torch.fit                     lists the changed functions
python -m dimwise.torch.fit --against PYTHON    also shows each diff from that Python's torch
python -m dimwise.torch.fit --record            once the tests pass, marks this torch as tested
"""

import argparse
import difflib
import json
import subprocess
import sys
from typing import Any

import torch

from dimwise.torch.install.fingerprints import (
    FINGERPRINT_PATH,
    compute_fingerprint,
    find_changed_members,
    get_source,
    load_tested_releases,
)
from dimwise.torch.install.patch_set import PatchSet, UnsupportedTorchError
from dimwise.torch.install.registry import PRIVATE_APIS, list_patches, resolve_private_apis

RELEASE = torch.__version__.partition("+")[0]


def collect_dependencies() -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
    """Returns the members of torch that each patch or package needs, and the error of any other."""
    patch_sets: list[PatchSet] = []
    dependencies, errors = {}, {}
    for patch in list_patches():
        try:
            patch_sets.append(patch.create_patch_set(patch_sets))
            dependencies[patch.name] = patch_sets[-1].dependencies
        except UnsupportedTorchError as error:
            errors[patch.name] = str(error)
    for package in PRIVATE_APIS:
        try:
            dependencies[package] = resolve_private_apis(package)
        except UnsupportedTorchError as error:
            errors[package] = str(error)
    return dependencies, errors


def main(arguments: list[str] | None = None) -> int:
    """Runs the command with `arguments`, and returns 1 if this torch is incompatible, else 0."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--against", metavar="PYTHON", help="an interpreter with dimwise and a tested torch"
    )
    parser.add_argument("--record", action="store_true", help="store this torch's fingerprints")
    parser.add_argument("--sources", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    dependencies, errors = collect_dependencies()
    members = {name: member for group in dependencies.values() for name, member in group.items()}
    if options.sources:
        print(json.dumps({name: get_source(member) for name, member in members.items()}))
        return 0
    for dependent, reason in errors.items():
        print(f"{dependent} is incompatible: {reason}")
    if options.record:
        fingerprints = {name: compute_fingerprint(member) for name, member in members.items()}
        table = load_tested_releases() | {RELEASE: fingerprints}
        FINGERPRINT_PATH.write_text(json.dumps(table, indent=1, sort_keys=True) + "\n")
        return bool(errors)
    old_sources = {}
    if options.against:
        command = [options.against, "-m", "dimwise.torch.fit", "--sources"]
        old_sources = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    changed = find_changed_members(members)
    for name in changed:
        dependents = [dependent for dependent, group in dependencies.items() if name in group]
        print(f"{name} has changed; see {', '.join(dependents)}")
        if old_source := old_sources.get(name):
            new_lines = (get_source(members[name]) or "").splitlines()
            print(*difflib.unified_diff(old_source.splitlines(), new_lines, lineterm=""), sep="\n")
    print(f"torch {RELEASE}: {len(changed)} of {len(members)} members differ from the tested ones")
    return bool(changed or errors)


if __name__ == "__main__":
    sys.exit(main())
