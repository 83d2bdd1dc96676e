"""Prints the requirements of an installed package, less those whose names start with one of the other arguments."""

import sys
from importlib.metadata import requires

package, *unwanted = sys.argv[1:]
for requirement in requires(package):
    if "extra ==" not in requirement and not requirement.lower().startswith(tuple(unwanted)):
        print(requirement)
