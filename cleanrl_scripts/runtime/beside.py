"""Makes a script import the runtime that lies beside it, before any installed one. Scripts run this file.

That holds whatever the folder above is named, and whichever release is installed. A program that has imported the
package already keeps the one that it has.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

package = ModuleSpec("cleanrl_scripts", None, is_package=True)
package.submodule_search_locations = [str(Path(__file__).resolve().parent.parent)]
sys.modules.setdefault(package.name, module_from_spec(package))
